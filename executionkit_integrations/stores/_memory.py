"""The default store: one tree of budgets in one process, with nothing on disk."""

import itertools
import math
import operator
import threading
import time
from collections import OrderedDict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple, TypeVar

from .._values import periods
from .._values.names import parent_of, root_of
from .._values.usage import Tally, sum_of
from ._format import MAX_STEPS_PER_DAY, OTHER_STEPS, keep_until, periods_of
from ._types import (
    OPEN,
    SETTLED,
    Account,
    Balance,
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


@dataclass(slots=True)
class _Counter:
    """A total or a row. It is replaced, never changed."""

    keep_until: int | None = None
    tally: Tally = _NOTHING
    # The position of its first entry since it was cleared. It holds no share of an earlier one.
    born: float = math.inf
    reserved: int = 0
    credits: int = 0


class _Stored(NamedTuple):
    """An entry that is no longer open, and where it was counted."""

    entry: Entry
    position: int
    row: _RowName
    shares: Mapping[str, Tally]


_ZERO = _Counter()


class _Budget:
    def __init__(self) -> None:
        self.totals: dict[str, _Counter] = {}  # By period.
        self.rows: dict[_RowName, _Counter] = {}
        self.marks: dict[tuple[str, str], str] = {}  # Tokens, by period and name.
        self.receipts: dict[str, None] = {}
        self.journal: dict[str, _Stored] = OrderedDict()  # By id.

    def counts(self, stored: _Stored) -> bool:
        """Whether its share is still here. Whatever erases a share deletes its row."""
        return self.rows.get(stored.row, _ZERO).born <= stored.position


class _Draft:
    """Writes to several dicts, collected so that they happen together or not at all."""

    def __init__(self) -> None:
        self._edits: dict[int, dict[Any, Any]] = {}
        self.calls: list[tuple[Any, ...]] = []  # Each is a built-in function and its arguments.

    def edits(self, table: dict[K, V]) -> dict[K, V]:
        """The items that will be set in `table`. The caller adds to them."""
        edits = self._edits.get(id(table))
        if edits is None:
            edits = self._edits[id(table)] = {}
            self.calls.append((operator.ior, table, edits))
        return edits

    def append(self, table: dict[K, V], key: K, value: V, most: int) -> None:
        """Set an item, and let the oldest go if the table would have more than `most`."""
        self.calls.append((operator.setitem, table, key, value))
        if len(table) >= most and key not in table:
            self.remove(table, next(iter(table)))

    def remove(self, table: dict[K, V], key: K) -> None:
        self.calls.append((table.pop, key, None))

    def clear(self, table: dict[K, V]) -> None:
        self.calls.append((table.clear,))


class MemoryStore:
    """Keeps the `Store` contract for one tree of budgets, but no labels, which nothing here shows.

    Two things can break into a change at any line: a KeyboardInterrupt, and the garbage collector,
    which can close a stream and so settle. It therefore works on a draft, and starts again if
    another change got in first.
    """

    target = None

    def __init__(self) -> None:
        self.identity = f"memory:{next(_serial)}"
        self._lock = threading.RLock()
        self._drafts: set[_Draft] = set()  # Those that no other change has overtaken.
        self._budgets: dict[str, _Budget] = {}
        self._overrides: dict[str, int] = {}
        self._steps: dict[str, dict[str, int]] = {}  # By day, each step's `keep_until`.
        self._open: dict[str, Entry] = {}
        self._lease_ends: dict[str, float] = {}
        self._recent: dict[str, _Stored] = OrderedDict()
        self._provisional: dict[str, _Stored] = OrderedDict()
        self._unswept: list[str] = []

    def write(self, writes: Sequence[Write]) -> list[Outcome]:
        with self._lock:
            return [self._write(write) for write in writes]

    def renew(self, root: str, entry_ids: Sequence[str], lease: float) -> None:
        with self._lock:
            now = time.monotonic()
            for entry_id in entry_ids:
                if self._lease_ends.get(entry_id, now) > now:
                    self._lease_ends[entry_id] = now + lease
                    if entry_id not in self._open:  # The garbage collector has just ended it.
                        self._lease_ends.pop(entry_id, None)

    def override(self, root: str, budget: str, cap: int | None) -> None:
        if cap is None:
            self._overrides.pop(budget, None)
        else:
            self._budget(budget)
            self._overrides[budget] = cap

    def mark(self, root: str, account: Account, name: str, token: str) -> bool:
        budget, period = account
        return self._budget(budget).marks.setdefault((period, name), token) == token

    def clear(self, root: str, budgets: Sequence[str], clearing: Clearing) -> None:
        for key in budgets:
            self._change(self._clear, key, clearing)

    def forget_calls(self, root: str, keys: Keys) -> bool:
        with self._lock:
            for _, forgotten in self._budgets_in(keys):
                for entry_id, stored in forgotten.journal.copy().items():
                    for budget in filter(None, map(self._budgets.get, stored.shares)):
                        budget.journal.pop(entry_id, None)
        return False

    def drop_expired(self, roots: Collection[str], now: int) -> bool:
        with self._lock:
            self._unswept = self._unswept or list(self._budgets)
            keys = self._unswept[-_SWEPT_AT_ONCE:]
            del self._unswept[-_SWEPT_AT_ONCE:]
            self._change(self._drop_expired, keys, min(now, int(periods.wall_clock())))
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
            kept = self._budgets.get(budget, _Budget())
            entries = [each.entry for each in list(kept.journal.values()) if kept.counts(each)]
        wanted = {}
        for entry in entries:
            details = entry.details
            if details and since <= details.time < until and run_id in (None, details.run_id):
                wanted[details.time, entry.id] = entry
        return (wanted[place] for place in sorted(wanted))

    def sums(self, root: str, selection: Selection) -> Iterator[Row]:
        for key, budget in self._budgets_in(selection.keys):
            if not selection.has_budget(key):
                continue
            for (day, hour, model, step), row in budget.rows.copy().items():
                if selection.has_time(day, hour):
                    yield Row(key, day, model, step, row.tally).grouped(selection.by)

    def totals(self, root: str, keys: Keys, period: str) -> Iterator[tuple[str, Tally]]:
        return ((key, each.totals.get(period, _ZERO).tally) for key, each in self._budgets_in(keys))

    def ranking(self, root: str, budget: str, period: str, count: int) -> Iterator[Ranking]:
        spenders = [each for each in self.totals(root, below(budget), period) if any(each[1])]
        children = [(key, tally) for key, tally in spenders if parent_of(key) == budget]
        total = sum_of(tally for _, tally in children)
        yield Ranking(children, len(children), total, len(children) == len(spenders))

    def budgets(self, root: str, keys: Keys) -> Iterator[tuple[str, None]]:
        return ((key, None) for key, _ in self._budgets_in(keys))

    def roots(self) -> list[str]:
        return list({root_of(key) for key in list(self._budgets)})

    def close(self) -> None:
        pass

    def _change(self, drafting: Callable[..., V], *arguments: object) -> V:
        """Let a method fill in a draft, and make its writes unless another has overtaken it."""
        with self._lock:
            while True:
                draft = _Draft()
                self._drafts.add(draft)
                result = drafting(draft, *arguments)
                calls = [(self._drafts.remove, draft), (self._drafts.clear,), *draft.calls]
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
        for limit, balance in zip(write.limits, balances, strict=True):
            if not limit.is_kept(balance):
                return Outcome("refused", balances)
        draft.edits(self._open)[entry.id] = entry
        draft.edits(self._lease_ends)[entry.id] = time.monotonic() + write.lease
        for key, amount in entry.amounts.items():
            _add(draft, self._budget(key).totals, periods_of(entry.slot), reserved=amount)
        return Outcome("done", balances)

    def _put(self, draft: _Draft, entry: Entry) -> bool:
        """Returns False for a credit that has counted under another id."""
        old, was_open = self._find(entry.id), entry.id in self._open
        if old and old.entry.revision >= entry.revision:
            return True
        if not (old or was_open or entry.revision == SETTLED):
            return True
        its_periods = periods_of(entry.slot)
        if credit := entry.credit:
            budget = self._budget(credit.budget)
            if credit.receipt in budget.receipts:
                return False
            if credit.receipt:
                draft.edits(budget.receipts)[credit.receipt] = None
            _add(draft, budget.totals, its_periods, credits=credit.amount)
        draft.remove(self._open, entry.id)
        draft.remove(self._lease_ends, entry.id)
        shares = entry.tallies
        if old:
            counted = self._take_off(draft, old)
            if entry.revision > SETTLED:
                shares = {key: tally for key, tally in shares.items() if key in counted}
        stored = _Stored(entry, next(_serial), self._row_for(draft, entry, shares), shares)
        rows_until = entry.charge.rows_until if entry.charge else 0
        to_release = dict(entry.amounts) if was_open else {}
        for key, tally in shares.items():
            budget = self._budget(key)
            _add(draft, budget.totals, its_periods, tally, stored.position, -to_release.pop(key, 0))
            until = max(rows_until, budget.rows.get(stored.row, _ZERO).keep_until or 0)
            _add(draft, budget.rows, {stored.row: until}, tally, stored.position)
            if entry.revision <= SETTLED or entry.id in budget.journal:
                draft.append(budget.journal, entry.id, stored, JOURNAL_LENGTH)
        for key, amount in to_release.items():
            _add(draft, self._budget(key).totals, its_periods, reserved=-amount)
        draft.append(self._recent, entry.id, stored, _RECENT_ENTRIES)
        if entry.is_provisional:
            draft.append(self._provisional, entry.id, stored, _PROVISIONAL_ENTRIES)
        elif old:
            draft.remove(self._provisional, entry.id)
        return True

    def _find(self, entry_id: str) -> _Stored | None:
        return self._recent.get(entry_id) or self._provisional.get(entry_id)

    def _budget(self, key: str) -> _Budget:
        return self._budgets.get(key) or self._budgets.setdefault(key, _Budget())

    def _budgets_in(self, keys: Keys) -> list[tuple[str, _Budget]]:
        found = [keys.first] if keys.first == keys.last else filter(keys.has, list(self._budgets))
        return [(key, budget) for key in sorted(found) if (budget := self._budgets.get(key))]

    def _balances(self, write: Write) -> list[Balance]:
        return [self._balance(limit.budget, limit.period) for limit in write.limits]

    def _balance(self, key: str, period: str) -> Balance:
        budget = self._budgets.get(key)
        total = budget.totals.get(period, _ZERO) if budget else _ZERO
        return Balance(total.tally, total.reserved, self._overrides.get(key), total.credits)

    def _has_overdue(self) -> bool:
        return min(self._lease_ends.values(), default=math.inf) <= time.monotonic()

    def _take_off(self, draft: _Draft, old: _Stored) -> list[str]:
        """Returns the budgets in which it still counted."""
        counted = []
        for key, tally in old.shares.items():
            budget = self._budgets.get(key)
            if budget and budget.counts(old):
                counted.append(key)
                _subtract(draft, budget.rows, [old.row], tally, old.position)
                _subtract(draft, budget.totals, old.entry.slot.periods, tally, old.position)
                if old.entry.revision < SETTLED:
                    draft.remove(budget.journal, old.entry.id)
        return counted

    def _row_for(self, draft: _Draft, entry: Entry, shares: Mapping[str, Tally]) -> _RowName:
        charge, day = entry.charge, entry.slot.day
        if not (charge and shares):
            return day, 0, "", ""
        steps, step = self._steps.setdefault(day, {}), charge.step
        if step not in steps and len(steps) >= MAX_STEPS_PER_DAY:
            step = OTHER_STEPS
        elif steps.get(step, -1) < charge.rows_until:
            draft.edits(steps)[step] = charge.rows_until
        return day, entry.row_hour, charge.model, step

    def _clear(self, draft: _Draft, key: str, clearing: Clearing) -> None:
        budget = self._budgets.get(key)
        if budget is None:
            return
        totals = budget.totals
        edits = draft.edits(totals)
        draft.clear(budget.marks)
        for name, row in budget.rows.copy().items():
            day, hour, _, _ = name
            if clearing.days is None:
                draft.remove(budget.rows, name)
            elif day in clearing.days and clearing.hour in (None, hour):
                draft.remove(budget.rows, name)
                _subtract(draft, totals, [*clearing.days[day], f"H{hour}"], row.tally, math.inf)
        for period, parts in clearing.credits.items():
            if total := edits.get(period) or totals.get(period):
                taken = sum(totals.get(part, _ZERO).credits for part in parts)
                edits[period] = replace(total, credits=max(total.credits - taken, 0))
        for period in list(totals) if clearing.days is None else clearing.periods:
            old = totals.get(period, _ZERO)
            if old.reserved:
                edits[period] = _Counter(old.keep_until, reserved=old.reserved)
            else:
                draft.remove(totals, period)
        if clearing.forgets:
            draft.clear(budget.receipts)
            draft.clear(budget.journal)
            draft.remove(self._overrides, key)
            if not any(total.reserved for total in list(totals.values())):
                draft.remove(self._budgets, key)
            if not parent_of(key):
                draft.clear(self._steps)

    def _drop_expired(self, draft: _Draft, keys: Sequence[str], now: int) -> None:
        for day, steps in self._steps.copy().items():
            if max(steps.values(), default=math.inf) <= now:
                draft.remove(self._steps, day)
        for budget in filter(None, map(self._budgets.get, keys)):
            _remove_expired(draft, budget.totals, now)
            _remove_expired(draft, budget.rows, now)
            for period, name in list(budget.marks):
                if (keep_until(period) or math.inf) <= now:
                    draft.remove(budget.marks, (period, name))
            for entry_id, stored in list(budget.journal.items()):
                if stored.entry.keep_until <= now:
                    draft.remove(budget.journal, entry_id)


def _add(
    draft: _Draft,
    table: dict[K, _Counter],
    names: Mapping[K, int | None],  # Each with its `keep_until`.
    tally: Tally | None = None,
    position: float = math.inf,
    reserved: int = 0,
    credits: int = 0,
) -> None:
    edits = draft.edits(table)
    for name, until in names.items():
        old = edits.get(name) or table.get(name, _ZERO)
        edits[name] = _Counter(
            until,
            old.tally.plus(tally) if tally else old.tally,
            min(old.born, position),
            old.reserved + reserved,
            old.credits + credits,
        )


def _subtract(
    draft: _Draft, table: dict[K, _Counter], names: Sequence[K], tally: Tally, position: float
) -> None:
    """From those of these counters that are stored, and that were there by this position."""
    edits = draft.edits(table)
    for name in names:
        old = edits.get(name) or table.get(name)
        if old and old.born <= position and old.born < math.inf:
            edits[name] = replace(old, tally=old.tally.minus(tally))


def _remove_expired(draft: _Draft, table: dict[K, _Counter], now: int) -> None:
    for name, counter in table.copy().items():
        if (counter.keep_until or math.inf) <= now and not counter.reserved:
            draft.remove(table, name)
