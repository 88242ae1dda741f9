"""The default store: one tree of budgets in one process, with nothing on disk."""

import itertools
import math
import operator
import threading
import time
from collections import OrderedDict
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, TypeVar

from .._values import periods
from .._values.names import parent_of, root_of
from .._values.usage import Tally, sum_of
from ._format import MAX_STEPS_PER_DAY, OTHER_STEPS, keep_until
from ._types import (
    OPEN,
    SETTLED,
    Account,
    Balance,
    Charge,
    Clearing,
    Entry,
    Keys,
    Outcome,
    Ranking,
    Row,
    Selection,
    Write,
    below,
)

JOURNAL_LENGTH = 1000
_RECENT_ENTRIES = 1024  # No reply is lost here, so a repeat follows at once.
_PROVISIONAL_ENTRIES = 20_000
_SWEPT_AT_ONCE = 20  # How many budgets one call searches for expired things.
_NOTHING = Tally()
_serial = itertools.count()

K = TypeVar("K")
V = TypeVar("V")
_RowName = tuple[str, int, str, str]  # The day, hour, model and step.


@dataclass(slots=True, eq=False)
class _Counter:
    """A total or a row. A reset discards it, so a late correction reaches only the old one."""

    tally: Tally = _NOTHING
    keep_until: int = 0  # A row's. A total's follows from its period.


class _Stored(NamedTuple):
    """An entry that is no longer open, and where it was counted."""

    entry: Entry
    row: _RowName
    counters: dict[str, list[_Counter]]  # By budget key: the row, and then the totals.


class _Budget:
    def __init__(self, key: str) -> None:
        self.key = key
        self.override: int | None = None
        self.reserved: dict[periods.Slot, int] = {}
        self.rows: dict[_RowName, _Counter] = {}
        self.receipts: set[str] = set()
        self.journal: dict[str, _Stored] = OrderedDict()  # By id.
        # These three are by period.
        self.totals: dict[str, _Counter] = {}
        self.credits: dict[str, int] = {}
        self.marks: dict[str, dict[str, str]] = {}  # Each alert's token.

    def balance(self, period: str) -> Balance:
        total, credits = self.totals.get(period), self.credits.get(period, 0)
        held = [amount for slot, amount in self.reserved.copy().items() if period in slot.periods]
        return Balance(total.tally if total else _NOTHING, sum(held), self.override, credits)

    def counts(self, stored: _Stored) -> bool:
        """Whether the entry's share is still here. Whatever erases a share discards its row."""
        return self.rows.get(stored.row) is stored.counters[self.key][0]


_UNUSED = _Budget("")


class _Draft:
    """Changes that are collected first, so that they happen together or not at all."""

    def __init__(self) -> None:
        self.tallies: dict[_Counter, Tally] = {}
        self.calls: list[tuple[Any, ...]] = []  # Each is a built-in function and its arguments.

    def add(self, counters: Iterable[_Counter], tally: Tally) -> None:
        for counter in counters:
            self.tallies[counter] = self.tallies.get(counter, counter.tally).plus(tally)

    def add_money(self, table: dict[K, int], key: K, amount: int) -> None:
        """An amount that comes to 0 or less is removed."""
        total = table.get(key, 0) + amount
        if total > 0:
            self.put(table, key, total)
        else:
            self.remove(table, key)

    def put(self, table: dict[K, V], key: K, value: V, most: float = math.inf) -> None:
        """Set an item, and let the oldest go if the table would have more than `most`."""
        self.calls.append((operator.setitem, table, key, value))
        if len(table) >= most and key not in table:
            self.remove(table, next(iter(table)))

    def remove(self, table: dict[K, V], key: K) -> None:
        self.calls.append((table.pop, key, None))

    def clear(self, *tables: dict[Any, Any] | set[str]) -> None:
        self.calls += [(table.clear,) for table in tables]


class MemoryStore:
    """Keeps the `Store` contract for one tree of budgets, but no labels, which nothing here shows.

    Two things can break into a change at any line: a KeyboardInterrupt, and the garbage collector,
    which can close a stream and so settle. It therefore works on a draft, and starts again if
    another change got in first. For the same reason, it loops over copies of its tables.
    """

    target = None

    def __init__(self) -> None:
        self.identity = f"memory:{next(_serial)}"
        self._lock = threading.RLock()
        self._drafts: set[_Draft] = set()  # Those that no other change has overtaken.
        self._budgets: dict[str, _Budget] = {}
        self._steps: dict[str, dict[str, int]] = {}  # By day, each step's `keep_until`.
        self._open: dict[str, Entry] = {}
        self._lease_ends: dict[str, float] = {}
        self._recent: dict[str, _Stored] = OrderedDict()
        self._provisional: dict[str, _Stored] = OrderedDict()
        self._unswept: list[_Budget] = []

    def write(self, writes: Sequence[Write]) -> list[Outcome]:
        with self._lock:
            return [self._write(write) for write in writes]

    def renew(self, root: str, entry_ids: Sequence[str], lease: float) -> None:
        self._change(self._renew, entry_ids, lease)

    def override(self, root: str, budget: str, cap: int | None) -> None:
        with self._lock:
            self._budget(budget).override = cap

    def mark(self, root: str, account: Account, name: str, token: str) -> bool:
        budget, period = account
        return self._budget(budget).marks.setdefault(period, {}).setdefault(name, token) == token

    def clear(self, root: str, budgets: Sequence[str], clearing: Clearing) -> None:
        for budget in filter(None, map(self._budgets.get, budgets)):
            self._change(self._clear, budget, clearing)

    def forget_calls(self, root: str, keys: Keys) -> bool:
        with self._lock:
            for forgotten in self._budgets_in(keys):
                for entry_id, stored in forgotten.journal.copy().items():
                    for key in stored.counters:
                        self._budgets.get(key, _UNUSED).journal.pop(entry_id, None)
        return False

    def drop_expired(self, roots: Collection[str], now: int) -> bool:
        now = min(now, int(periods.wall_clock()))
        with self._lock:
            _drop(self._steps, now, lambda _, steps: max(steps.values(), default=None))
            self._unswept = self._unswept or list(self._budgets.values())
            for budget in self._unswept[-_SWEPT_AT_ONCE:]:
                for by_period in (budget.totals, budget.credits, budget.marks):
                    _drop(by_period, now, lambda period, _: keep_until(period))
                _drop(budget.rows, now, lambda _, row: row.keep_until)
                _drop(budget.journal, now, lambda _, stored: stored.entry.keep_until)
            del self._unswept[-_SWEPT_AT_ONCE:]
            return bool(self._unswept)

    def read(self, root: str, accounts: Sequence[Account]) -> tuple[list[Balance], list[Entry]]:
        with self._lock:
            balances = [self._balance(budget, period) for budget, period in accounts]
            return balances, self.holds(root, "overdue") if self._has_overdue() else []

    def holds(self, root: str, which: Literal["live", "overdue"]) -> list[Entry]:
        with self._lock:
            now = time.monotonic()
            return [
                entry
                for entry in list(self._open.values())
                if (self._lease_ends.get(entry.id, math.inf) > now) == (which == "live")
            ]

    def journal(
        self, root: str, budget: str, since: float, until: float, run_id: str | None
    ) -> Iterator[Entry]:
        with self._lock:
            kept = self._budgets.get(budget, _UNUSED)
            entries = [each.entry for each in list(kept.journal.values()) if kept.counts(each)]
        wanted = {}
        for entry in entries:
            details = entry.details
            if details and since <= details.time < until and run_id in (None, details.run_id):
                wanted[details.time, entry.id] = entry
        return (wanted[place] for place in sorted(wanted))

    def sums(self, root: str, selection: Selection) -> Iterator[Row]:
        for budget in self._budgets_in(selection.keys):
            if selection.has_budget(budget.key):
                for (day, hour, model, step), row in budget.rows.copy().items():
                    if selection.has_time(day, hour):
                        yield Row(budget.key, day, model, step, row.tally).grouped(selection.by)

    def totals(self, root: str, keys: Keys, period: str) -> Iterator[tuple[str, Tally]]:
        return ((budget.key, budget.balance(period).tally) for budget in self._budgets_in(keys))

    def ranking(self, root: str, budget: str, period: str, count: int) -> Iterator[Ranking]:
        spenders = [each for each in self.totals(root, below(budget), period) if any(each[1])]
        children = [(key, tally) for key, tally in spenders if parent_of(key) == budget]
        total = sum_of(tally for _, tally in children)
        yield Ranking(children, len(children), total, len(children) == len(spenders))

    def budgets(self, root: str, keys: Keys) -> Iterator[tuple[str, None]]:
        return ((budget.key, None) for budget in self._budgets_in(keys))

    def roots(self) -> list[str]:
        return list({root_of(key) for key in list(self._budgets)})

    def close(self) -> None:
        pass

    def _change(self, drafting: Callable[..., V], *arguments: object) -> V:
        """Let a method fill in a draft, and make its changes unless another has overtaken it."""
        with self._lock:
            while True:
                draft = _Draft()
                self._drafts.add(draft)
                result = drafting(draft, *arguments)
                calls = [(self._drafts.remove, draft), (self._drafts.clear,), *draft.calls]
                for counter, tally in draft.tallies.items():
                    calls.append((setattr, counter, "tally", tally))
                try:
                    # This loop runs no Python code, so no signal or finalizer can split it.
                    list(itertools.starmap(operator.call, calls))
                except KeyError:
                    continue
                return result

    def _write(self, write: Write) -> Outcome:
        entry = write.entry
        if self._has_overdue() and not write.is_lapse:
            return Outcome("overdue", [])
        if entry and entry.revision == OPEN:
            return self._change(self._reserve, entry, write)
        is_done = self._change(self._put, entry) if entry else True
        return Outcome("done" if is_done else "refused", self._balances(write))

    def _reserve(self, draft: _Draft, entry: Entry, write: Write) -> Outcome:
        balances = self._balances(write)
        if entry.id in self._open or self._find(entry.id):
            return Outcome("done", balances)
        if not write.has_room(balances):
            return Outcome("refused", balances)
        draft.put(self._open, entry.id, entry)
        draft.put(self._lease_ends, entry.id, time.monotonic() + write.lease)
        for key, amount in entry.amounts.items():
            draft.add_money(self._budget(key).reserved, entry.slot, amount)
        return Outcome("done", balances)

    def _renew(self, draft: _Draft, entry_ids: Sequence[str], lease: float) -> None:
        now = time.monotonic()
        for entry_id in entry_ids:
            if self._lease_ends.get(entry_id, now) > now:
                draft.put(self._lease_ends, entry_id, now + lease)

    def _put(self, draft: _Draft, entry: Entry) -> bool:
        """Returns False for a credit that has counted under another id."""
        old, was_open = self._find(entry.id), entry.id in self._open
        if not entry.follows(old.entry.revision if old else None, was_open):
            return True
        if credit := entry.credit:
            budget = self._budget(credit.budget)
            if credit.receipt in budget.receipts:
                return False
            if credit.receipt:
                draft.calls.append((budget.receipts.add, credit.receipt))
            for period in entry.slot.periods:
                draft.add_money(budget.credits, period, credit.amount)
        if was_open:
            draft.remove(self._open, entry.id)
            draft.remove(self._lease_ends, entry.id)
            for key, amount in entry.amounts.items():
                draft.add_money(self._budget(key).reserved, entry.slot, -amount)
        counted = self._take_off(draft, old) if old else []
        stored = self._book(draft, entry, entry.shares(counted))
        draft.put(self._recent, entry.id, stored, _RECENT_ENTRIES)
        if entry.is_provisional:
            draft.put(self._provisional, entry.id, stored, _PROVISIONAL_ENTRIES)
        elif old:
            draft.remove(self._provisional, entry.id)
        return True

    def _take_off(self, draft: _Draft, old: _Stored) -> list[str]:
        """Returns the budgets in which the earlier revision still counted."""
        budgets = filter(None, map(self._budgets.get, old.counters))
        counted = [budget for budget in budgets if budget.counts(old)]
        for budget in counted:
            draft.add(old.counters[budget.key], _NOTHING.minus(old.entry.tallies[budget.key]))
            if old.entry.revision < SETTLED:
                draft.remove(budget.journal, old.entry.id)
        return [budget.key for budget in counted]

    def _book(self, draft: _Draft, entry: Entry, shares: dict[str, Tally]) -> _Stored:
        charge, day = entry.charge, entry.slot.day
        if not (charge and shares):
            return _Stored(entry, (day, 0, "", ""), {})
        stored = _Stored(entry, (day, entry.row_hour, charge.model, self._step(day, charge)), {})
        for key, tally in shares.items():
            budget = self._budget(key)
            row = _counter(budget.rows, stored.row)
            row.keep_until = max(row.keep_until, charge.rows_until)
            totals = [_counter(budget.totals, period) for period in entry.slot.periods]
            stored.counters[key] = [row, *totals]
            draft.add(stored.counters[key], tally)
            if entry.revision <= SETTLED or entry.id in budget.journal:
                draft.put(budget.journal, entry.id, stored, JOURNAL_LENGTH)
        return stored

    def _step(self, day: str, charge: Charge) -> str:
        steps = self._steps.setdefault(day, {})
        if charge.step not in steps and len(steps) >= MAX_STEPS_PER_DAY:
            return OTHER_STEPS
        steps[charge.step] = max(steps.get(charge.step, 0), charge.rows_until)
        return charge.step

    def _clear(self, draft: _Draft, budget: _Budget, clearing: Clearing) -> None:
        draft.clear(budget.marks)
        if clearing.days is None:
            draft.clear(budget.rows, budget.totals, budget.credits)
        for name, row in budget.rows.copy().items():
            day, hour, _, _ = name
            if clearing.days and day in clearing.days and clearing.hour in (None, hour):
                totals = map(budget.totals.get, [*clearing.days[day], f"H{hour}"])
                draft.add(filter(None, totals), _NOTHING.minus(row.tally))
                draft.remove(budget.rows, name)
        for period, parts in clearing.credits.items():
            taken = sum(budget.credits.get(part, 0) for part in parts)
            draft.add_money(budget.credits, period, -taken)
        for period in clearing.periods:
            draft.remove(budget.totals, period)
            draft.remove(budget.credits, period)
        if clearing.forgets:
            draft.clear(budget.receipts, budget.journal)
            draft.calls.append((setattr, budget, "override", None))
            if not budget.reserved:
                draft.remove(self._budgets, budget.key)
            if not parent_of(budget.key):
                draft.clear(self._steps)

    def _find(self, entry_id: str) -> _Stored | None:
        return self._recent.get(entry_id) or self._provisional.get(entry_id)

    def _budget(self, key: str) -> _Budget:
        return self._budgets.get(key) or self._budgets.setdefault(key, _Budget(key))

    def _budgets_in(self, keys: Keys) -> Iterator[_Budget]:
        found = [keys.first] if keys.first == keys.last else filter(keys.has, list(self._budgets))
        return filter(None, map(self._budgets.get, sorted(found)))

    def _balances(self, write: Write) -> list[Balance]:
        return [self._balance(limit.budget, limit.period) for limit in write.limits]

    def _balance(self, key: str, period: str) -> Balance:
        return self._budgets.get(key, _UNUSED).balance(period)

    def _has_overdue(self) -> bool:
        return min(self._lease_ends.values(), default=math.inf) <= time.monotonic()


def _counter(table: dict[K, _Counter], name: K) -> _Counter:
    """An empty one changes no figure, so it need not wait for the draft."""
    return table.get(name) or table.setdefault(name, _Counter())


def _drop(table: dict[K, Any], now: int, time_of: Callable[[K, Any], int | None]) -> None:
    """Remove the items whose time has passed. A time of None never does."""
    for key, value in table.copy().items():
        if (time_of(key, value) or math.inf) <= now:
            table.pop(key, None)
