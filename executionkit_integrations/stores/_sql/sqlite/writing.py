"""`Store.write` on SQLite, inside a transaction that holds the file's lock."""

import json
from collections.abc import Mapping, Sequence
from sqlite3 import Connection
from typing import Any, NamedTuple

from ...._values.usage import Tally
from ..._format import (
    LIMB,
    MAX_STEPS_PER_DAY,
    OTHER_STEPS,
    balance_from,
    encode_entry,
    encode_label,
    periods_of,
    split,
    to_json,
)
from ..._types import OPEN, SETTLED, Balance, Charge, Credit, Entry, Outcome, Write
from ..dialect import Dialect
from ..limbs import CREDITS, RESERVED, TALLY, adding, listed
from ..statement import listing_of


def _marks(count: int) -> str:
    return listed(["?"] * count)


_TOTAL = [*RESERVED, *TALLY]
_ADD_TO_TOTAL = f"""INSERT INTO totals VALUES ({_marks(len(_TOTAL) + 4)})
    ON CONFLICT (budget, period)
    DO UPDATE SET {adding("totals", _TOTAL)}, born = coalesce(born, excluded.born)"""
_ADD_TO_RESERVED = f"""INSERT INTO totals (budget, period, keep_until, {listed(RESERVED)}, born)
    VALUES ({_marks(5)}, NULL)
    ON CONFLICT (budget, period) DO UPDATE SET {adding("totals", RESERVED)}"""
_ADD_TO_CREDITS = f"""INSERT INTO credits VALUES ({_marks(5)})
    ON CONFLICT (budget, period) DO UPDATE SET {adding("credits", CREDITS)}"""
_ADD_TO_ROW = f"""INSERT INTO spending VALUES ({_marks(len(TALLY) + 7)})
    ON CONFLICT (budget, day, hour, model, step) DO UPDATE SET {adding("spending", TALLY)}"""
_ROW = "budget = ? AND day = ? AND hour = ? AND model = ? AND step = ?"
# _ADD_TO_ROW leaves this out, as SQLite rewrites an index entry for any column that is set.
_KEEP_ROW = f"UPDATE spending SET keep_until = ? WHERE {_ROW} AND keep_until < ?"

_NAMED = [f"${column}" for column in TALLY]
_TAKE_OFF_ROW = f"""UPDATE spending SET {adding("spending", TALLY, _NAMED)}
    WHERE budget = $budget AND day = $day AND hour = $hour AND model = $model AND step = $step
    AND born <= $position"""
_TAKE_OFF_TOTALS = f"""UPDATE totals SET {adding("totals", TALLY, _NAMED)}
    WHERE budget = $budget AND period IN (SELECT value FROM json_each($periods))
    AND born <= $position"""

_BALANCE = Dialect().balance("$budget", "$period")
_OVERDUE = f"SELECT 1 FROM holds WHERE root = ? AND lease_end <= {Dialect.clock}"
_OPEN = f"INSERT INTO holds VALUES (?, ?, {Dialect.clock} + ?, ?)"
_IS_KNOWN = """SELECT 1 FROM holds WHERE root = $root AND id = $id
    UNION ALL SELECT 1 FROM entries WHERE id = $id"""
_FIND = """SELECT position, revision, time, day, hour, model, step, record IS NOT NULL
    FROM entries WHERE id = ?"""
_PUT = f"REPLACE INTO entries VALUES (NULL, {_marks(10)})"
_SHARE = "budget = $budget AND time = $time AND id = $id"
_STEPS_OF_DAY = "steps WHERE root = ? AND day = ?"
_SET_LABEL = """INSERT INTO labels VALUES (?, ?)
    ON CONFLICT (budget) DO UPDATE SET label = excluded.label WHERE ? AND label != excluded.label"""


class _Stored(NamedTuple):
    position: int
    revision: int
    time: int
    day: str
    hour: int
    model: str
    step: str
    is_listed: bool


def write_all(db: Connection, writes: Sequence[Write]) -> list[Outcome]:
    roots = {write.root for write in writes if not write.is_lapse}
    overdue = {root for root in roots if _value(db, _OVERDUE, [root])}
    return [
        Outcome("overdue", [])
        if write.root in overdue and not write.is_lapse
        else _write(db, write)
        for write in writes
    ]


def _write(db: Connection, write: Write) -> Outcome:
    entry = write.entry
    if entry and entry.revision == OPEN:
        return _reserve(db, entry, write)
    is_done = _put(db, entry) if entry else True
    for key, label in {**write.default_labels, **write.labels}.items():
        db.execute(_SET_LABEL, (key, encode_label(label), key in write.labels))
    return Outcome("done" if is_done else "refused", _balances(db, write))


def _balances(db: Connection, write: Write) -> list[Balance]:
    accounts = [{"budget": limit.budget, "period": limit.period} for limit in write.limits]
    return [balance_from(db.execute(_BALANCE, account).fetchone()[1:]) for account in accounts]


def _reserve(db: Connection, entry: Entry, write: Write) -> Outcome:
    balances = _balances(db, write)
    if _value(db, _IS_KNOWN, {"root": entry.root, "id": entry.id}):
        return Outcome("done", balances)
    if not all(limit.is_kept(found) for limit, found in zip(write.limits, balances, strict=True)):
        return Outcome("refused", balances)
    db.execute(_OPEN, (entry.root, entry.id, write.lease, encode_entry(entry)))
    _add_amounts(db, _ADD_TO_RESERVED, entry, entry.amounts)
    return Outcome("done", balances)


def _put(db: Connection, entry: Entry) -> bool:
    """Returns False for a credit that has counted under another id."""
    old = next(map(_Stored._make, db.execute(_FIND, [entry.id]).fetchall()), None)
    if old and old.revision >= entry.revision:
        return True
    closing = db.execute("DELETE FROM holds WHERE root = ? AND id = ?", (entry.root, entry.id))
    was_open = closing.rowcount > 0
    if not (old or was_open or entry.revision == SETTLED):
        return True
    if entry.credit and not _add_credit(db, entry, entry.credit):
        return False
    shares, listing = entry.tallies, listing_of(entry)
    if old:
        counted = [key for key in entry.budgets if _take_off(db, entry, old, key)]
        if entry.revision > SETTLED:
            shares = {key: tally for key, tally in shares.items() if key in counted}
            listing = listing if old.is_listed else listing._replace(run_id=None, record=None)
    charge = entry.charge if shares else None
    names = (charge.model, _step_for(db, entry, charge)) if charge else ("", "")
    row = (entry.slot.day, entry.row_hour, *names)
    began, run_id, record = listing
    stored = (entry.id, entry.revision, entry.keep_until, began, *row, run_id, record)
    position = db.execute(_PUT, stored).lastrowid
    to_release = {key: -amount for key, amount in entry.amounts.items()} if was_open else {}
    for key, tally in shares.items():
        share = (key, began, entry.id, entry.keep_until, to_json(tally))
        db.execute("INSERT INTO shares VALUES (?, ?, ?, ?, ?)", share)
        figures = (*split(tally), position)
        released = divmod(to_release.pop(key, 0), LIMB)
        totals = [(key, *each, *released, *figures) for each in periods_of(entry.slot).items()]
        db.executemany(_ADD_TO_TOTAL, totals)
        until = charge and charge.rows_until
        db.execute(_ADD_TO_ROW, (key, *row, until, *figures))
        db.execute(_KEEP_ROW, (until, key, *row, until))
    if to_release:
        _add_amounts(db, _ADD_TO_RESERVED, entry, to_release)
    return True


def _add_amounts(db: Connection, sql: str, entry: Entry, amounts: Mapping[str, int]) -> None:
    periods = periods_of(entry.slot).items()
    rows = [(key, *each, *divmod(amounts[key], LIMB)) for key in amounts for each in periods]
    db.executemany(sql, rows)


def _add_credit(db: Connection, entry: Entry, credit: Credit) -> bool:
    if credit.receipt:
        receipt = (credit.budget, credit.receipt)
        if not db.execute("INSERT OR IGNORE INTO receipts VALUES (?, ?)", receipt).rowcount:
            return False
    _add_amounts(db, _ADD_TO_CREDITS, entry, {credit.budget: credit.amount})
    _add_amounts(db, _ADD_TO_RESERVED, entry, {credit.budget: 0})  # Listings go by the totals.
    return True


def _take_off(db: Connection, entry: Entry, old: _Stored, budget: str) -> bool:
    """Take an earlier revision's share off a budget. Returns whether it still counted there."""
    where = old._asdict() | {"budget": budget, "id": entry.id}
    share = _value(db, f"SELECT tally FROM shares WHERE {_SHARE}", where)
    still_counts = False
    if share:
        negative = Tally().minus(Tally(*json.loads(share)))
        where |= dict(zip(TALLY, split(negative), strict=True))
        still_counts = db.execute(_TAKE_OFF_ROW, where).rowcount > 0
    if still_counts:
        db.execute(_TAKE_OFF_TOTALS, where | {"periods": to_json(entry.slot.periods)})
    if still_counts or entry.revision <= SETTLED:
        db.execute(f"DELETE FROM shares WHERE {_SHARE}", where)
    else:
        db.execute(f"UPDATE shares SET tally = NULL WHERE {_SHARE}", where)
    return still_counts


def _value(db: Connection, query: str, parameters: Any) -> Any:
    """The first column of the first row, or None."""
    rows = db.execute(query, parameters).fetchall()
    return rows[0][0] if rows else None


def _step_for(db: Connection, entry: Entry, charge: Charge) -> str:
    day = (entry.root, entry.slot.day)
    query = f"SELECT keep_until FROM {_STEPS_OF_DAY} AND step = ?"
    keep_until = _value(db, query, (*day, charge.step))
    counting = f"SELECT count(*) FROM {_STEPS_OF_DAY}"
    if keep_until is None and _value(db, counting, day) >= MAX_STEPS_PER_DAY:
        return OTHER_STEPS
    if keep_until is None or keep_until < charge.rows_until:
        db.execute("REPLACE INTO steps VALUES (?, ?, ?, ?)", (*day, charge.step, charge.rows_until))
    return charge.step
