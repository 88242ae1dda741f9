"""The default store: one process, nothing on disk."""

import heapq
import itertools
import math
import threading
import time
from collections import OrderedDict
from collections.abc import Sequence
from operator import lshift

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

_RECENT_IDS = 1024
_serial = itertools.count()

# A tally is kept as one integer with a field of bits for each count. This makes adding a
# call to a total or a row a single addition.
_BITS = 100
_FIELD = (1 << _BITS) - 1
_SHIFTS = tuple(range(0, _BITS * len(Tally._fields), _BITS))


def _pack(tally: Tally) -> int:
    packed: int = sum(map(lshift, tally, _SHIFTS))
    return packed


def _unpack(packed: int) -> Tally:
    return Tally(*(packed >> shift & _FIELD for shift in _SHIFTS))


class _Total:
    __slots__ = ("packed", "reserved")

    def __init__(self) -> None:
        self.packed = self.reserved = 0


class _Budget:
    __slots__ = ("claims", "keep_until", "label", "latest", "rows", "slot", "totals")

    def __init__(self) -> None:
        self.totals: dict[str, _Total] = {}
        self.rows: dict[tuple[str, int, str, str], int] = {}
        self.keep_until: dict[str, int] = {}
        self.claims: dict[tuple[str, str], str] = {}
        self.label: Label | None = None
        self.slot: Slot | None = None
        self.latest = _Total()  # What all five periods of `slot` have yet to be given.

    def spread(self) -> dict[str, _Total]:
        """The totals, brought up to date."""
        slot, latest = self.slot, self.latest
        if slot and (latest.packed or latest.reserved):
            packed, reserved, latest.packed, latest.reserved = latest.packed, latest.reserved, 0, 0
            for period in slot.periods:
                self.totals[period].packed += packed
                self.totals[period].reserved += reserved
        return self.totals

    def drop_old(self, period: str, now: int) -> bool:
        """Drop what has expired of a period. Returns False if an open hold still needs it."""
        if self.keep_until.get(period, math.inf) <= now:
            del self.keep_until[period]
            self.rows = {row: sums for row, sums in self.rows.copy().items() if row[0] != period}
        if period in self.spread() and (drop_time(period) or math.inf) <= now:
            if self.totals[period].reserved:
                return False
            del self.totals[period]
            self.slot = None
            self.claims = {key: who for key, who in self.claims.copy().items() if key[0] != period}
        return True


class MemoryStore:
    """Keeps the `Store` contract for one tree of budgets."""

    def __init__(self) -> None:
        self.identity = f"memory:{next(_serial)}"
        # Re-entrant: the garbage collector can close a stream, and so settle, at any point.
        self._lock = threading.RLock()
        self._budgets: dict[str, _Budget] = {}
        self._holds: dict[str, tuple[Hold, float]] = {}
        self._next_lapse = math.inf
        self._ended: OrderedDict[str, None] = OrderedDict()
        self._lapsed: dict[str, Entry] = {}
        self._steps: dict[str, set[str]] = {}
        self._expiry: list[tuple[int, str, str]] = []  # A heap of time, budget and period.

    def reserve(
        self, root: str, hold: Hold, limits: Sequence[Limit], lease: float
    ) -> tuple[bool, list[Balance]]:
        with self._lock:
            now = self._lapse_due()
            fits = True
            balances = []
            for budget, period, ceiling in limits:
                spent, reserved = balance = self._balance(budget, period)
                balances.append(balance)
                if spent + reserved > ceiling:
                    fits = False
            hold_id = hold.id
            if hold_id in self._holds or hold_id in self._ended or hold_id in self._lapsed:
                return True, balances
            if fits:
                self._holds[hold_id] = (hold, now + lease)
                if now + lease < self._next_lapse:
                    self._next_lapse = now + lease
                self._add_reserved(hold, 1)
            return fits, balances

    def settle(
        self, root: str, hold_id: str, entry: Entry | None, watch: Sequence[Account]
    ) -> list[int]:
        with self._lock:
            self._lapse_due()
            if hold_id not in self._ended:
                self._ended[hold_id] = None
                if len(self._ended) > _RECENT_IDS:
                    self._ended.popitem(last=False)
                if held := self._holds.pop(hold_id, None):
                    self._add_reserved(held[0], -1)
                elif estimate := self._lapsed.pop(hold_id, None):
                    self._take_back(estimate)
                if entry:
                    self._book(entry)
            spent = []
            for budget, period in watch:
                spent.append(self._balance(budget, period)[0])
            return spent

    def read(self, root: str, accounts: Sequence[Account]) -> list[tuple[Tally, int]]:
        with self._lock:
            self._lapse_due()
            totals = [self._total(budget, period) for budget, period in accounts]
            return [(_unpack(total.packed), total.reserved) for total in totals]

    def renew(self, root: str, hold_ids: Sequence[str], lease: float) -> None:
        with self._lock:
            until = self._lapse_due() + lease
            self._next_lapse = min(self._next_lapse, until)
            for hold_id in hold_ids:
                if held := self._holds.get(hold_id):
                    self._holds[hold_id] = (held[0], until)

    def holds(self, root: str, budget: str) -> list[OpenHold]:
        with self._lock:
            self._lapse_due()
            holds = [hold for hold, _ in list(self._holds.values())]
        return [
            OpenHold((entry := hold.estimate()).model, entry.step, amount)
            for hold in holds
            for key, amount in hold.amounts
            if key == budget
        ]

    def rows(
        self, root: str, budget: str, first_day: str, last_day: str, *, descendants: bool
    ) -> list[Row]:
        with self._lock:
            self._lapse_due()
            return [
                Row(key, *row, _unpack(packed))
                for key in (self._subtree(budget) if descendants else [budget])
                if key in self._budgets
                for row, packed in self._budgets[key].rows.copy().items()
                if packed and first_day <= row[0] <= last_day
            ]

    def budgets(self) -> list[tuple[str, Label | None]]:
        with self._lock:
            self._lapse_due()
            return [
                (key, budget.label)
                for key, budget in self._budgets.copy().items()
                if budget.label or self._total(key, ALL_TIME).packed
            ]

    def claim(self, root: str, account: Account, name: str, token: str) -> bool:
        with self._lock:
            return self._budget(account[0]).claims.setdefault((account[1], name), token) == token

    def reset(self, root: str, budget: str, slot: Slot, per: Per | None) -> None:
        covers = Span(slot, per).covers
        with self._lock:
            self._lapse_due()
            for state in map(self._budget, self._subtree(budget)):
                state.spread()
                for row in [row for row in state.rows.copy() if covers(row[0], row[1])]:
                    packed = state.rows.pop(row)
                    for period in slot_of(row[0], row[1]).periods:
                        if period in state.totals:
                            state.totals[period].packed -= packed
                for period in (slot.periods[KINDS.index(per)], slot.periods[-1]):
                    if period in state.totals:
                        state.totals[period].packed = 0
                state.claims.clear()
            for hold_id, entry in self._lapsed.copy().items():
                if covers(entry.slot.day, entry.slot.hour):
                    kept = [pair for pair in entry.tallies if not is_within(pair[0], budget)]
                    self._lapsed[hold_id] = entry._replace(tallies=kept)

    def close(self) -> None:
        pass

    def _budget(self, key: str) -> _Budget:
        return self._budgets.get(key) or self._budgets.setdefault(key, _Budget())

    def _subtree(self, budget: str) -> list[str]:
        return [key for key in list(self._budgets) if is_within(key, budget)]

    def _total(self, budget: str, period: str) -> _Total:
        try:
            return self._budgets[budget].spread()[period]
        except KeyError:
            return _Total()

    def _balance(self, key: str, period: str) -> Balance:
        budget = self._budgets.get(key)
        if budget and budget.slot and period in budget.slot.periods:
            total, latest = budget.totals[period], budget.latest
            return (total.packed + latest.packed) & _FIELD, total.reserved + latest.reserved
        total = self._total(key, period)
        return total.packed & _FIELD, total.reserved

    def _turn_to(self, key: str, slot: Slot) -> _Budget:
        """The budget, with this slot's totals as its current ones."""
        self._drop_old(slot.hour)
        budget = self._budget(key)
        for period in slot.periods:
            if period not in budget.totals:
                budget.totals.setdefault(period, _Total())
                if until := drop_time(period):
                    heapq.heappush(self._expiry, (until, key, period))
        budget.spread()
        budget.slot = slot
        return budget

    def _drop_old(self, now: int) -> None:
        for _ in range(DROPS_AT_ONCE):
            if not self._expiry or self._expiry[0][0] > now:
                return
            _, key, period = heapq.heappop(self._expiry)
            if not self._budgets[key].drop_old(period, now):
                heapq.heappush(self._expiry, (now + 1, key, period))

    def _add_reserved(self, hold: Hold, sign: int) -> None:
        slot = hold.slot
        for key, amount in hold.amounts:
            budget = self._budgets.get(key)
            if budget is None or budget.slot is not slot:
                budget = self._turn_to(key, slot)
            budget.latest.reserved += amount * sign

    def _book(self, entry: Entry) -> None:
        slot, hourly, keep_until, model, step, tallies, labels = entry
        day = slot.day
        if step not in self._steps.get(day, ()):
            step = self._admit_step(day, step)
        row = (day, slot.hour if hourly else 0, model, step)
        latest, packed = None, 0
        for key, tally in tallies:
            if tally is not latest:
                latest, packed = tally, _pack(tally)
            budget = self._budgets.get(key)
            if budget is None or budget.slot is not slot:
                budget = self._turn_to(key, slot)
            budget.latest.packed += packed
            budget.rows[row] = budget.rows.get(row, 0) + packed
            if budget.keep_until.get(day, -1) < keep_until:
                budget.keep_until[day] = keep_until
                heapq.heappush(self._expiry, (keep_until, key, day))
        for key, label in labels:
            self._budget(key).label = label

    def _take_back(self, estimate: Entry) -> None:
        slot, hourly, _, model, step, tallies, _ = estimate
        if step not in self._steps.get(slot.day, (step,)):
            step = OTHER_STEPS
        row = (slot.day, slot.hour if hourly else 0, model, step)
        for key, tally in tallies:
            packed = _pack(tally)
            for period in slot.periods:
                self._total(key, period).packed -= packed
            if row in (rows := self._budget(key).rows):
                rows[row] -= packed

    def _admit_step(self, day: str, step: str) -> str:
        steps = self._steps.setdefault(day, set())
        if len(self._steps) > 7:
            del self._steps[min(self._steps)]
        if len(steps) >= MAX_STEPS_PER_DAY:
            return OTHER_STEPS
        steps.add(step)
        return step

    def _lapse_due(self) -> float:
        """Lapse the holds whose lease has ended, and return the time."""
        now = time.monotonic()
        if now >= self._next_lapse:
            self._next_lapse = math.inf
            for hold_id, (hold, until) in self._holds.copy().items():
                if until > now:
                    self._next_lapse = min(self._next_lapse, until)
                elif self._holds.pop(hold_id, None):
                    self._add_reserved(hold, -1)
                    estimate = self._lapsed[hold_id] = hold.estimate()
                    self._book(estimate._replace(labels=()))
            while len(self._lapsed) > 100 * _RECENT_IDS:
                del self._lapsed[next(iter(self._lapsed))]
        return now
