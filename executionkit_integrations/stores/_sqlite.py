"""The store for the processes of one machine. Its tables are in schema.sql."""

import time
from collections.abc import Sequence
from functools import lru_cache, partial
from sqlite3 import Cursor
from typing import Any

from .._values.errors import StoreUnavailableError
from .._values.names import is_within
from .._values.periods import ALL_TIME, KINDS, Per, Slot, slot_of
from .._values.usage import Tally
from ._base import (
    MAX_STEPS_PER_DAY,
    OTHER_STEPS,
    Account,
    Balance,
    Entry,
    Hold,
    Label,
    Limit,
    OpenHold,
    Row,
)
from ._expiry import DROPS_AT_ONCE, Span, drop_time
from ._records import (
    LIMB,
    RECENT_IDS,
    Overdue,
    decode_amounts,
    decode_hold,
    decode_label,
    encode_hold,
    encode_label,
    join,
    open_in,
)
from ._sqlite_file import ReadOnlySession, Session

_UPKEEP_CALLS = 256  # After this many, in all processes together, old ids and the log are cleared.


def _add_money(name: str) -> str:
    """SQL that adds the three parameters from `_addend`. The low limb is never negative."""
    low = f"({name}_low + ?)"
    return f"{name}_high = {name}_high + ? + {low} / {LIMB}, {name}_low = {low} % {LIMB}"


def _addend(amount: int) -> tuple[int, ...]:
    high, low = divmod(amount, LIMB)
    return high, low, low


def _addends(tally: Tally) -> tuple[int, ...]:
    return _addend(tally[0]) + _addend(tally[1]) + tally[2:]


_COUNTS = Tally._fields[2:]
_COLUMNS = ("cost_high", "cost_low", "estimated_high", "estimated_low", *_COUNTS)
_TALLY = ", ".join(_COLUMNS)
_ADD_TALLY = ", ".join(
    [_add_money("cost"), _add_money("estimated"), *(f"{name} = {name} + ?" for name in _COUNTS)]
)
_IN_SLOT = "budget = ? AND period IN (?, ?, ?, ?, ?)"
_ROW = "budget = ? AND day = ? AND hour = ? AND model = ? AND step = ?"
# "0" follows "/" in ASCII, so this range holds exactly the descendants.
_SUBTREE = "(budget = :budget OR budget > :budget || '/' AND budget < :budget || '0')"

_ADD_RESERVED = f"UPDATE totals SET {_add_money('reserved')} WHERE {_IN_SLOT}"
_ADD_TO_TOTALS = f"UPDATE totals SET {_ADD_TALLY}, {_add_money('reserved')} WHERE {_IN_SLOT}"
_ADD_TO_ROW = f"UPDATE spending SET {_ADD_TALLY} WHERE {_ROW} AND keep_until >= ?"
_KEEP_LONGER = "DO UPDATE SET keep_until = max(keep_until, excluded.keep_until)"
_OPEN_TOTAL = "INSERT OR IGNORE INTO totals (budget, period, keep_until) VALUES (?, ?, ?)"
_OPEN_ROW = f"""INSERT INTO spending (budget, day, hour, model, step, keep_until)
    VALUES (?, ?, ?, ?, ?, ?) ON CONFLICT (budget, day, hour, model, step) {_KEEP_LONGER}"""
_KEEP_STEP = f"INSERT INTO steps VALUES (?, ?, ?, ?) ON CONFLICT (root, day, step) {_KEEP_LONGER}"
_READ_BALANCE = """SELECT cost_high, cost_low, reserved_high, reserved_low
    FROM totals WHERE budget = ? AND period = ?"""
_READ_TOTAL = f"""SELECT reserved_high, reserved_low, {_TALLY}
    FROM totals WHERE budget = ? AND period = ?"""
_FIND_CALL = """SELECT
    (SELECT min(lease_end) FROM holds),
    (SELECT record FROM holds WHERE root = ? AND id = ?),
    (SELECT record FROM lapsed WHERE root = ? AND id = ?),
    (SELECT 1 FROM ended WHERE root = ? AND id = ?)"""
_SET_LABEL = """INSERT INTO labels VALUES (?, ?)
    ON CONFLICT (budget) DO UPDATE SET label = excluded.label WHERE label != excluded.label"""
_DROP_OLD = [
    f"""DELETE FROM {table} WHERE ({key}) IN
    (SELECT {key} FROM {table} WHERE keep_until <= ? {unless} LIMIT {DROPS_AT_ONCE})"""
    for table, key, unless in [
        ("totals", "budget, period", "AND reserved_high = 0 AND reserved_low = 0"),
        ("spending", "budget, day, hour, model, step", ""),
        ("steps", "root, day, step", ""),
        ("claims", "budget, period, name", ""),
    ]
]


class SQLiteStore:
    """Keeps the `Store` contract in one file. Reads never wait for writes."""

    def __init__(self, path: str, timeout: float, read_only: bool) -> None:
        self._arguments = (path, timeout, read_only)
        self.identity = f"sqlite:///{path}"
        self._reader = (ReadOnlySession if read_only else Session)(path, timeout, "BEGIN")
        self._writer = None if read_only else Session(path, timeout, "BEGIN IMMEDIATE")

    def __eq__(self, other: object) -> bool:
        return isinstance(other, SQLiteStore) and self._arguments == other._arguments

    def __hash__(self) -> int:
        return hash(self._arguments)

    def __reduce__(self) -> tuple[Any, ...]:
        return shared_store, self._arguments

    def reserve(
        self, root: str, hold: Hold, limits: Sequence[Limit], lease: float
    ) -> tuple[bool, list[Balance]]:
        return self._writing().run(_reserve, root, hold, encode_hold(hold), limits, lease)

    def settle(
        self, root: str, hold_id: str, entry: Entry | None, watch: Sequence[Account]
    ) -> list[int]:
        writer = self._writing()
        spent, needs_upkeep = writer.run(_settle, root, hold_id, entry, watch)
        if needs_upkeep:
            writer.checkpoint()
        return spent

    def read(self, root: str, accounts: Sequence[Account]) -> list[tuple[Tally, int]]:
        return self._reader.run(_read, accounts)

    def renew(self, root: str, hold_ids: Sequence[str], lease: float) -> None:
        self._writing().run(_renew, root, hold_ids, lease)

    def holds(self, root: str, budget: str) -> list[OpenHold]:
        return self._reader.run(_holds, root, budget)

    def rows(
        self, root: str, budget: str, first_day: str, last_day: str, *, descendants: bool
    ) -> list[Row]:
        stored, overdue = self._reader.run(_rows, budget, first_day, last_day, descendants)
        rows = (Row._make((*row[:5], join(row[5:]))) for row in stored)
        return overdue.rows(rows, budget, first_day, last_day, descendants)

    def budgets(self) -> list[tuple[str, Label | None]]:
        return self._reader.run(_budgets)

    def claim(self, root: str, account: Account, name: str, token: str) -> bool:
        return self._writing().run(_claim, account, name, token)

    def reset(self, root: str, budget: str, slot: Slot, per: Per | None) -> None:
        self._writing().run(_reset, root, budget, slot, per)

    def close(self) -> None:
        self._reader.close()
        if self._writer:
            self._writer.close()

    def close_unless_on(self, inode: int | None) -> None:
        self._reader.close_unless_on(inode)
        if self._writer:
            self._writer.close_unless_on(inode)

    def _writing(self) -> Session:
        if self._writer is None:
            raise StoreUnavailableError(f"The store {self.identity} was opened only for reading.")
        return self._writer


@lru_cache(maxsize=16)
def shared_store(path: str, timeout: float, read_only: bool) -> SQLiteStore:
    """Trackers that are made for each request share their connections."""
    return SQLiteStore(path, timeout, read_only)


def _reserve(
    db: Cursor, root: str, hold: Hold, record: str, limits: Sequence[Limit], lease: float
) -> tuple[bool, list[Balance]]:
    known = any(_find_call(db, root, hold.id))
    fits = True
    balances = []
    for budget, period, ceiling in limits:
        spent, reserved = balance = _balance(db, budget, period)
        balances.append(balance)
        if spent + reserved > ceiling:
            fits = False
    if fits and not known:
        db.execute(
            "INSERT INTO holds VALUES (?, ?, ?, ?)", (root, hold.id, time.time() + lease, record)
        )
        for budget, amount in hold.amounts:
            _add_to_periods(db, _ADD_RESERVED, (*_addend(amount), budget), hold.slot)
    return fits or known, balances


def _settle(
    db: Cursor, root: str, hold_id: str, entry: Entry | None, watch: Sequence[Account]
) -> tuple[list[int], bool]:
    held, lapsed, ended = _find_call(db, root, hold_id)
    needs_upkeep = False
    if not ended:
        db.execute("INSERT INTO ended VALUES (NULL, ?, ?)", (root, hold_id))
        needs_upkeep = _trim_if_due(db, "ended")
        if held:
            _end_hold(db, root, held, entry)
        else:
            if lapsed:
                db.execute("DELETE FROM lapsed WHERE root = ? AND id = ?", (root, hold_id))
                _take_back(db, root, decode_hold(lapsed).estimate)
            if entry:
                _book(db, root, entry, {})
    return [_balance(db, budget, period)[0] for budget, period in watch], needs_upkeep


def _read(db: Cursor, accounts: Sequence[Account]) -> list[tuple[Tally, int]]:
    overdue = _overdue(db)
    results = []
    for account in accounts:
        row = db.execute(_READ_TOTAL, account).fetchone()
        total, reserved = (join(row[2:]), row[0] * LIMB + row[1]) if row else (Tally(), 0)
        results.append(overdue.balance(account, total, reserved))
    return results


def _renew(db: Cursor, root: str, hold_ids: Sequence[str], lease: float) -> None:
    now = time.time()
    db.executemany(
        "UPDATE holds SET lease_end = ? WHERE root = ? AND id = ? AND lease_end > ?",
        [(now + lease, root, hold_id, now) for hold_id in hold_ids],
    )


def _holds(db: Cursor, root: str, budget: str) -> list[OpenHold]:
    db.execute("SELECT record FROM holds WHERE root = ? AND lease_end > ?", (root, time.time()))
    return open_in(budget, [decode_hold(record) for (record,) in db])


def _rows(
    db: Cursor, budget: str, first_day: str, last_day: str, descendants: bool
) -> tuple[list[Any], Overdue]:
    db.execute(
        f"""SELECT budget, day, hour, model, step, {_TALLY} FROM spending
        WHERE {_SUBTREE if descendants else "budget = :budget"} AND day BETWEEN :first AND :last""",
        {"budget": budget, "first": first_day, "last": last_day},
    )
    return db.fetchall(), _overdue(db)


def _budgets(db: Cursor) -> list[tuple[str, Label | None]]:
    found = _overdue(db).budgets()
    db.execute(
        f"SELECT budget, NULL FROM totals WHERE period = ? AND ({' OR '.join(_COLUMNS)})",
        (ALL_TIME,),
    )
    found.update(db.fetchall())
    found.update((key, decode_label(label)) for key, label in db.execute("SELECT * FROM labels"))
    return list(found.items())


def _claim(db: Cursor, account: Account, name: str, token: str) -> bool:
    db.execute(
        "INSERT OR IGNORE INTO claims VALUES (?, ?, ?, ?, ?)",
        (*account, name, token, drop_time(account[1])),
    )
    db.execute(
        "SELECT token FROM claims WHERE budget = ? AND period = ? AND name = ?", (*account, name)
    )
    return bool(db.fetchone()[0] == token)


def _reset(db: Cursor, root: str, budget: str, slot: Slot, per: Per | None) -> None:
    _lapse_overdue(db)
    span = Span(slot, per)
    covered = f"{_SUBTREE} AND day BETWEEN :first AND :last AND hour = coalesce(:hour, hour)"
    bounds = {"budget": budget, "first": span.first_day, "last": span.last_day, "hour": span.hour}
    db.execute(f"SELECT budget, day, hour, {_TALLY} FROM spending WHERE {covered}", bounds)
    for key, day, hour, *numbers in db.fetchall():
        _take_off_totals(db, key, slot_of(day, hour), join(numbers))
    db.execute(f"DELETE FROM spending WHERE {covered}", bounds)
    db.execute(
        f"""UPDATE totals SET {", ".join(f"{column} = 0" for column in _COLUMNS)}
        WHERE {_SUBTREE} AND period IN (:period, :hour)""",
        {"budget": budget, "period": slot.periods[KINDS.index(per)], "hour": slot.periods[-1]},
    )
    db.execute(f"DELETE FROM claims WHERE {_SUBTREE}", bounds)
    for (record,) in db.execute("SELECT record FROM lapsed WHERE root = ?", (root,)).fetchall():
        hold_id, held_in, amounts, estimate = decode_hold(record)
        if span.covers(estimate.slot.day, estimate.slot.hour):
            kept = [pair for pair in estimate.tallies if not is_within(pair[0], budget)]
            hold = Hold(hold_id, held_in, amounts, partial(estimate._replace, tallies=kept))
            db.execute(
                "UPDATE lapsed SET record = ? WHERE root = ? AND id = ?",
                (encode_hold(hold), root, hold_id),
            )


def _find_call(db: Cursor, root: str, hold_id: str) -> tuple[str | None, str | None, int | None]:
    """Lapse what is due. Then give the call's open hold, its lapsed one, and whether it ended."""
    row = db.execute(_FIND_CALL, (root, hold_id) * 3).fetchone()
    if row[0] is not None and row[0] <= time.time():
        _lapse_overdue(db)
        row = db.execute(_FIND_CALL, (root, hold_id) * 3).fetchone()
    return row[1], row[2], row[3]


def _overdue(db: Cursor) -> Overdue:
    db.execute("SELECT record FROM holds WHERE lease_end <= ?", (time.time(),))
    return Overdue(record for (record,) in db)


def _lapse_overdue(db: Cursor) -> None:
    db.execute("SELECT root, id, record FROM holds WHERE lease_end <= ?", (time.time(),))
    for root, hold_id, record in db.fetchall():
        _end_hold(db, root, record, decode_hold(record).estimate)
        db.execute("INSERT INTO lapsed VALUES (NULL, ?, ?, ?)", (root, hold_id, record))
        _trim_if_due(db, "lapsed")


def _trim_if_due(db: Cursor, table: str) -> bool:
    """After an insert, now and then drop the ids that are no longer recent."""
    position = db.lastrowid or 0
    if is_due := position % _UPKEEP_CALLS == 0:
        db.execute(f"DELETE FROM {table} WHERE position <= ?", (position - RECENT_IDS,))
    return is_due


def _balance(db: Cursor, budget: str, period: str) -> Balance:
    row = db.execute(_READ_BALANCE, (budget, period)).fetchone()
    return (row[0] * LIMB + row[1], row[2] * LIMB + row[3]) if row else (0, 0)


def _end_hold(db: Cursor, root: str, record: str, entry: Entry | None) -> None:
    hold_id, day, hour, amounts = decode_amounts(record)
    db.execute("DELETE FROM holds WHERE root = ? AND id = ?", (root, hold_id))
    if entry:
        same_slot = entry.slot.hour == hour and entry.slot.day == day
        _book(db, root, entry, amounts if same_slot else {})
    for budget, amount in amounts.items():
        db.execute(_ADD_RESERVED, (*_addend(-amount), budget, *slot_of(day, hour).periods))


def _book(db: Cursor, root: str, entry: Entry, reserved: dict[str, int]) -> None:
    """Add the entry. What its budgets have in `reserved` is taken out of it and released."""
    slot, hourly, keep_until, model, step, tallies, labels = entry
    hour = slot.hour if hourly else 0
    for budget, tally in tallies:
        numbers = _addends(tally)
        released = _addend(-reserved.pop(budget, 0))
        _add_to_periods(db, _ADD_TO_TOTALS, (*numbers, *released, budget), slot)
        row = (budget, slot.day, hour, model, step, keep_until)
        if not db.execute(_ADD_TO_ROW, numbers + row).rowcount:
            row = (budget, slot.day, hour, model, _admit_step(db, root, entry), keep_until)
            _drop_old(db, slot)
            db.execute(_OPEN_ROW, row)
            db.execute(_ADD_TO_ROW, numbers + row)
    for budget, label in labels:
        db.execute(_SET_LABEL, (budget, encode_label(label)))


def _take_back(db: Cursor, root: str, estimate: Entry) -> None:
    slot = estimate.slot
    hour, step = slot.hour if estimate.hourly else 0, _admit_step(db, root, estimate)
    for budget, tally in estimate.tallies:
        _take_off_totals(db, budget, slot, tally)
        negative = _addends(Tally().minus(tally))
        db.execute(_ADD_TO_ROW, (*negative, budget, slot.day, hour, estimate.model, step, 0))


def _take_off_totals(db: Cursor, budget: str, slot: Slot, tally: Tally) -> None:
    negative = _addends(Tally().minus(tally))
    db.execute(_ADD_TO_TOTALS, (*negative, *_addend(0), budget, *slot.periods))


def _add_to_periods(db: Cursor, update: str, values: tuple[int | str, ...], slot: Slot) -> None:
    """Run an update on the slot's five totals. `values` ends with the budget."""
    if db.execute(update, values + slot.periods).rowcount < len(KINDS):
        _drop_old(db, slot)
        new = [
            period
            if db.execute(_OPEN_TOTAL, (values[-1], period, drop_time(period))).rowcount
            else None
            for period in slot.periods
        ]
        db.execute(update, (*values, *new))


def _admit_step(db: Cursor, root: str, entry: Entry) -> str:
    day, step = entry.slot.day, entry.step
    db.execute(
        "SELECT count(*), max(step = ?) FROM steps WHERE root = ? AND day = ?", (step, root, day)
    )
    count, admitted = db.fetchone()
    if count >= MAX_STEPS_PER_DAY and not admitted:
        return OTHER_STEPS
    db.execute(_KEEP_STEP, (root, day, step, entry.keep_until))
    return step


def _drop_old(db: Cursor, now: Slot) -> None:
    for statement in _DROP_OLD:
        db.execute(statement, (now.hour,))
