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
from .._values.names import is_within, parent_of, root_of
from .._values.usage import Tally, sum_of
from ._format import MAX_STEPS_PER_DAY, OTHER_STEPS, keep_until, periods_of
from ._types import (
    OPEN,
    SETTLED,
    Account,
    Balance,
    Charge,
    Clearing,
    Credit,
    Entry,
    Grouping,
    Label,
    Outcome,
    Ranking,
    Row,
    Write,
    is_near,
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


class _Mark(NamedTuple):
    keep_until: int | None
    token: str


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
        self.marks: dict[tuple[str, str], _Mark] = {}  # By period and name.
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
    """Keeps the `Store` contract for one tree of budgets.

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
        self._labels: dict[str, Label] = {}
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
        mark = _Mark(keep_until(period), token)
        return self._budget(budget).marks.setdefault((period, name), mark).token == token

    def clear(self, root: str, budgets: Sequence[str], clearing: Clearing) -> None:
        for key in budgets:
            self._change(self._clear, key, clearing)

    def forget_calls(self, root: str, top: str) -> bool:
        with self._lock:
            # Whatever an ancestor's journal has of this subtree is among the latest of its top.
            forgotten = self._budgets.get(top, _Budget()).journal
            for entry_id, stored in forgotten.copy().items():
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

    def sums(
        self,
        root: str,
        budget: str,
        first_day: str,
        last_day: str,
        *,
        hour: int | None,
        by: Collection[Grouping],
        depth: int | None,
    ) -> Iterator[Row]:
        for key in [budget] if depth == 0 else list(self._budgets):
            stored = self._budgets.get(key)
            if stored is None or not is_near(key, budget, depth):
                continue
            sums: dict[Row, Tally] = {}
            for (day, row_hour, model, step), counter in stored.rows.copy().items():
                if first_day <= day <= last_day and hour in (None, row_hour):
                    group = Row(key, day, model, step, _NOTHING).grouped(by)
                    sums[group] = sums.get(group, _NOTHING).plus(counter.tally)
            yield from (group._replace(tally=tally) for group, tally in sums.items())

    def ranking(self, root: str, budget: str, period: str, count: int) -> Ranking:
        below = [
            (key, stored.totals[period].tally)
            for key, stored in self._budgets.copy().items()
            if key.startswith(budget + "/") and any(stored.totals.get(period, _ZERO).tally)
        ]
        children = [(key, tally) for key, tally in below if parent_of(key) == budget]
        children.sort(key=lambda child: (-child[1].cost, child[0]))
        total = sum_of(tally for _, tally in children)
        return Ranking(children[:count], len(children), total, len(children) == len(below))

    def budgets(self, root: str, top: str) -> Iterator[tuple[str, Label | None]]:
        keys = sorted(key for key in list(self._budgets) if is_within(key, top))
        return ((key, self._labels.get(key)) for key in keys)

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
        for key, label in write.labels.items():
            self._budget(key)
            self._labels[key] = label
        for key, label in write.default_labels.items():
            self._budget(key)
            self._labels.setdefault(key, label)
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
            self._add_to_totals(draft, key, entry, reserved=amount)
        return Outcome("done", balances)

    def _put(self, draft: _Draft, entry: Entry) -> bool:
        """Returns False for a credit that has counted under another id."""
        old, was_open = self._find(entry.id), entry.id in self._open
        if old and old.entry.revision >= entry.revision:
            return True
        if not (old or was_open or entry.revision == SETTLED):
            return True
        if entry.credit and not self._add_credit(draft, entry, entry.credit):
            return False
        to_release = dict(entry.amounts) if was_open else {}
        draft.remove(self._open, entry.id)
        draft.remove(self._lease_ends, entry.id)
        shares = entry.tallies
        if old:
            counted = self._take_off(draft, old)
            if entry.revision > SETTLED:
                shares = {key: tally for key, tally in shares.items() if key in counted}
        stored = _Stored(entry, next(_serial), self._row_for(draft, entry, shares), shares)
        for key, tally in shares.items():
            self._add_to_totals(draft, key, entry, tally, stored.position, -to_release.pop(key, 0))
        for key, amount in to_release.items():
            self._add_to_totals(draft, key, entry, reserved=-amount)
        if entry.charge:
            self._add_to_rows(draft, stored, entry.charge)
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

    def _balances(self, write: Write) -> list[Balance]:
        return [self._balance(limit.budget, limit.period) for limit in write.limits]

    def _balance(self, key: str, period: str) -> Balance:
        budget = self._budgets.get(key)
        total = budget.totals.get(period, _ZERO) if budget else _ZERO
        return Balance(total.tally, total.reserved, self._overrides.get(key), total.credits)

    def _has_overdue(self) -> bool:
        return min(self._lease_ends.values(), default=math.inf) <= time.monotonic()

    def _add_credit(self, draft: _Draft, entry: Entry, credit: Credit) -> bool:
        receipts = self._budget(credit.budget).receipts
        if credit.receipt in receipts:
            return False
        if credit.receipt:
            draft.edits(receipts)[credit.receipt] = None
        self._add_to_totals(draft, credit.budget, entry, credits=credit.amount)
        return True

    def _add_to_totals(
        self,
        draft: _Draft,
        key: str,
        entry: Entry,
        tally: Tally | None = None,
        position: float = math.inf,
        reserved: int = 0,
        credits: int = 0,
    ) -> None:
        totals = self._budget(key).totals
        edits = draft.edits(totals)
        for period, until in periods_of(entry.slot).items():
            old = edits.get(period) or totals.get(period, _ZERO)
            edits[period] = _Counter(
                until,
                old.tally.plus(tally) if tally else old.tally,
                min(old.born, position),
                old.reserved + reserved,
                old.credits + credits,
            )

    def _add_to_rows(self, draft: _Draft, stored: _Stored, charge: Charge) -> None:
        entry, position, row, shares = stored
        for key, tally in shares.items():
            budget = self._budget(key)
            edits = draft.edits(budget.rows)
            old = edits.get(row) or budget.rows.get(row, _ZERO)
            until = max(old.keep_until or 0, charge.rows_until)
            edits[row] = _Counter(until, old.tally.plus(tally), min(old.born, position))
            if entry.revision <= SETTLED or entry.id in budget.journal:
                draft.append(budget.journal, entry.id, stored, JOURNAL_LENGTH)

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
            draft.remove(self._labels, key)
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
            for period in _expired(budget.totals, now):
                if not budget.totals.get(period, _ZERO).reserved:
                    draft.remove(budget.totals, period)
            for row in _expired(budget.rows, now):
                draft.remove(budget.rows, row)
            for mark in _expired(budget.marks, now):
                draft.remove(budget.marks, mark)
            for entry_id, stored in list(budget.journal.items()):
                if stored.entry.keep_until <= now:
                    draft.remove(budget.journal, entry_id)


def _subtract(
    draft: _Draft, table: dict[K, _Counter], names: Sequence[K], tally: Tally, position: float
) -> None:
    """From those of these counters that are stored, and that were there by this position."""
    edits = draft.edits(table)
    for name in names:
        old = edits.get(name) or table.get(name)
        if old and old.born <= position and old.born < math.inf:
            edits[name] = replace(old, tally=old.tally.minus(tally))


def _expired(table: dict[K, _Counter] | dict[K, _Mark], now: int) -> list[K]:
    return [key for key, kept in table.copy().items() if (kept.keep_until or math.inf) <= now]
