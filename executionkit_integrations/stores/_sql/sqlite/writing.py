"""`Store.write` on SQLite, inside a transaction that holds the file's lock."""

import json
from collections.abc import Mapping, Sequence
from sqlite3 import Connection, Row
from typing import Any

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
from ..tables import TABLES, journal_columns

_sql = Dialect()


def _upsert(table: str, added: Sequence[str]) -> str:
    """It takes a value for each column in order, and adds some of them if the key is taken."""
    marks = listed(["?"] * len(TABLES[table].columns))
    return f"INSERT INTO {table} VALUES ({marks}) {_sql.on_conflict(table)} {adding(table, added)}"


_ADD_TO_CREDITS = _upsert("credits", CREDITS)
_ADD_TO_TOTAL = _upsert("totals", [*RESERVED, *TALLY]) + ", born = coalesce(born, excluded.born)"
_ADD_TO_RESERVED = f"""INSERT INTO totals (budget, period, keep_until, {listed(RESERVED)}, born)
    VALUES (?, ?, ?, ?, ?, NULL) {_sql.on_conflict("totals")} {adding("totals", RESERVED)}"""
_ADD_TO_ROW = _upsert("spending", TALLY)
# _ADD_TO_ROW leaves this out, as SQLite rewrites an index entry for any column that is set.
_KEEP_ROW = """UPDATE spending SET keep_until = ?
    WHERE (budget, day, hour, model, step) = (?, ?, ?, ?, ?) AND keep_until < ?"""

_NAMED = [f"${column}" for column in TALLY]
_TAKE_OFF_ROW = f"""UPDATE spending SET {adding("spending", TALLY, _NAMED)}
    WHERE (budget, day, hour, model, step) = ($budget, $day, $hour, $model, $step)
    AND born <= $position"""
_TAKE_OFF_TOTALS = f"""UPDATE totals SET {adding("totals", TALLY, _NAMED)}
    WHERE budget = $budget AND {_sql.among("period", "$periods")} AND born <= $position"""
_SHARE = "shares WHERE budget = $budget AND time = $time AND id = $id"

_BALANCE = _sql.balance("$budget", "$period")
_OVERDUE = f"SELECT 1 FROM holds WHERE root = ? AND lease_end <= {_sql.clock}"
_IS_KNOWN = """SELECT 1 FROM holds WHERE root = $root AND id = $id
    UNION ALL SELECT 1 FROM entries WHERE id = $id"""
_OPEN = f"INSERT INTO holds (root, id, lease_end, record) VALUES (?, ?, {_sql.clock} + ?, ?)"
_PUT = """REPLACE INTO entries
    (id, revision, keep_until, day, hour, model, step, time, run_id, record)
    VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?)"""
_SET_LABEL = """INSERT INTO labels VALUES (?, ?)
    ON CONFLICT (budget) DO UPDATE SET label = excluded.label WHERE ? AND label != excluded.label"""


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
    if not write.has_room(balances):
        return Outcome("refused", balances)
    db.execute(_OPEN, (entry.root, entry.id, write.lease, encode_entry(entry)))
    _add_amounts(db, _ADD_TO_RESERVED, entry, entry.amounts)
    return Outcome("done", balances)


def _put(db: Connection, entry: Entry) -> bool:
    """Returns False for a credit that has counted under another id."""
    closing = db.execute("DELETE FROM holds WHERE root = ? AND id = ?", (entry.root, entry.id))
    was_open = closing.rowcount > 0
    old = None if was_open else _find(db, entry.id)
    if not entry.follows(old["revision"] if old else None, was_open):
        return True
    if entry.credit and not _add_credit(db, entry, entry.credit):
        return False
    counted = [key for key in entry.budgets if _take_off(db, entry, old, key)] if old else []
    shares = entry.shares(counted)
    began, run_id, record = journal_columns(entry).values()
    if old and old["record"] is None and entry.revision > SETTLED:
        run_id = record = None  # It has been forgotten.
    charge = entry.charge if shares else None
    names = (charge.model, _step_for(db, entry, charge)) if charge else ("", "")
    row = (entry.slot.day, entry.row_hour, *names)
    stored = (entry.id, entry.revision, entry.keep_until, *row, began, run_id, record)
    position = db.execute(_PUT, stored).lastrowid
    for key in entry.tallies if record else shares:
        tally = to_json(shares[key]) if key in shares else None
        share = (key, began, entry.id, entry.keep_until, tally)
        db.execute("INSERT INTO shares VALUES (?, ?, ?, ?, ?)", share)
    to_release = {key: -amount for key, amount in entry.amounts.items()} if was_open else {}
    for key in shares:
        figures = (*split(shares[key]), position)
        released = divmod(to_release.pop(key, 0), LIMB)
        totals = [(key, *each, *released, *figures) for each in periods_of(entry.slot).items()]
        db.executemany(_ADD_TO_TOTAL, totals)
        until = charge and charge.rows_until
        db.execute(_ADD_TO_ROW, (key, *row, until, *figures))
        db.execute(_KEEP_ROW, (until, key, *row, until))
    if to_release:
        _add_amounts(db, _ADD_TO_RESERVED, entry, to_release)
    return True


def _find(db: Connection, entry_id: str) -> dict[str, Any] | None:
    cursor = db.execute("SELECT * FROM entries WHERE id = ?", [entry_id])
    return next((dict(Row(cursor, values)) for values in cursor.fetchall()), None)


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


def _take_off(db: Connection, entry: Entry, old: dict[str, Any], budget: str) -> bool:
    """Take an earlier revision's share off a budget. Returns whether it still counted there."""
    where = old | {"budget": budget, "periods": to_json(entry.slot.periods)}
    share = _value(db, f"SELECT tally FROM {_SHARE}", where)
    db.execute(f"DELETE FROM {_SHARE}", where)
    if not share:
        return False
    where |= zip(TALLY, split(Tally().minus(Tally(*json.loads(share)))), strict=True)
    if not db.execute(_TAKE_OFF_ROW, where).rowcount:
        return False
    db.execute(_TAKE_OFF_TOTALS, where)
    return True


def _step_for(db: Connection, entry: Entry, charge: Charge) -> str:
    day, steps = (entry.root, entry.slot.day), "steps WHERE root = ? AND day = ?"
    until = _value(db, f"SELECT keep_until FROM {steps} AND step = ?", (*day, charge.step))
    if until is None and _value(db, f"SELECT count(*) FROM {steps}", day) >= MAX_STEPS_PER_DAY:
        return OTHER_STEPS
    if until is None or until < charge.rows_until:
        db.execute("REPLACE INTO steps VALUES (?, ?, ?, ?)", (*day, charge.step, charge.rows_until))
    return charge.step


def _value(db: Connection, query: str, parameters: Any) -> Any:
    """The first column of the first row, or None."""
    rows = db.execute(query, parameters).fetchall()
    return rows[0][0] if rows else None
