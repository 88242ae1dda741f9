"""One call's holds in all its budgets: taken all or none."""

import time
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from operator import add
from typing import NamedTuple

from .._tracker.ledger import OpenCall
from .._tracker.route import Booking, Caps, Guard, Leg, Reading, Route, new_id
from .._values.errors import StoreUnavailableError
from .._values.names import storable
from .._values.periods import Slot
from .._values.usage import CallUsage, Reply
from ..stores._base import Balance, Entry, Hold, Limit
from .meter import Meter
from .quote import Quote
from .request import CapId, Request

STALL_SECONDS = 3.0  # A stream that is silent for this long may have lost its reader.
_NO_CEILING = 8 * 10**27  # Above any balance, and within what the stores can hold.


class Part(NamedTuple):
    """The hold in one leg, and the balances that it found under the leg's caps."""

    leg: Leg
    caps: Caps
    hold_id: str
    balances: Sequence[Balance]


class Shortfall(NamedTuple):
    """A cap under which the call does not fit."""

    reading: Reading
    leg: Leg
    need: int
    room: int  # What is left, with idle calls counted as they should be.
    active: int  # What is held by calls that can be waited for.


class Reservation:
    """The part of a call that is about holding money. `Admission` decides when to take it."""

    thread = 0
    task: object = None
    progress_at = 0.0
    chunks = 0
    running_output = 0  # The tokens streamed, when last counted.
    # An adapter that can tell whether a stream's reader has stopped sets this.
    is_reader_away: Callable[[], bool] | None = None
    parts: Sequence[Part] = ()
    worst: Sequence[int] = ()  # By payer.
    amounts: Sequence[int] = ()  # The same, with what is claimed for the rest of a batch.
    place_in_batch = 0
    drawn: Mapping[CapId, int] = {}  # What it has taken of its batch's claim.
    is_claimed_for = False  # Whether that claim covers it, so that no cap is asked again.
    is_lowered = False

    def _plan(self, request: Request, meters: Sequence[Meter]) -> None:
        self.request = request
        self.meters = meters
        if len(meters) == 1:
            self.route, self.quotes = meters[0].route, [Quote(meters[0], request)]
        else:
            self.route, self.quotes = Route(meters), [Quote(each, request) for each in meters]
        self.replies = meters[-1].budget.tree.replies
        # The limit that the reservation covers. If `is_lowered`, the adapter must send it.
        self.output_limit = request.output_limit or self.replies.assumed_limit(request.model)

    def expected_usage(self, quote: Quote) -> CallUsage:
        output = min(self.replies.mean(self.request.model), self.output_limit)
        return quote.usage_with(max(output * self.request.choices, self.running_output))

    def expected_cost(self, payer: int) -> int:
        quote = self.quotes[payer]
        return quote.cost_of(self.expected_usage(quote))

    def take(
        self,
        claims: Sequence[int] | None = None,
        idle: Sequence[OpenCall] = (),
        store_is_down: bool = False,
    ) -> list[Shortfall]:
        """Hold the worst case if it fits. If not, hold nothing and say where it does not.

        Args:
            claims: By payer, more room to ask for and to hold.
            idle: Open calls that cannot finish while this one waits.
            store_is_down: Go on without a shared store, where `on_store_error` allows it.
        """
        self.worst = self.amounts = worst = [0] * len(self.quotes)
        for payer in self.route.paying:
            worst[payer] = self.quotes[payer].worst_case(self.output_limit)
        if claims:
            self.amounts = list(map(add, worst, claims))
        self.progress_at = time.monotonic()
        try:
            for leg in self.route.legs:
                if shortfalls := self._take_leg(leg, idle, store_is_down):
                    self.drop()
                    return shortfalls
        except BaseException:
            self.drop()
            raise
        return []

    def drop(self) -> None:
        parts, self.parts = self.parts, ()
        for part in parts:
            part.leg.release(part.hold_id)

    def is_stalled(self, now: float) -> bool:
        if now - self.progress_at < STALL_SECONDS:
            return False
        return self.is_reader_away() if self.is_reader_away else self.chunks > 0

    def share(self, store: str, budget: str, period: str, in_full: bool) -> tuple[int, int]:
        for leg, caps, _, _ in self.parts:
            is_there = leg.ledger.identity == store and budget in leg.payer_of
            if is_there and period in caps.slot.periods:
                payer = leg.payer_of[budget]
                worst = self.worst[payer]
                counts_as = worst if in_full else min(worst, self.expected_cost(payer))
                return self.amounts[payer], counts_as
        return 0, 0

    def _take_leg(self, leg: Leg, idle: Sequence[OpenCall], store_is_down: bool) -> list[Shortfall]:
        ledger, caps = leg.ledger, leg.caps()
        may_skip = ledger.is_shared and leg.tree.allows_when_down
        hold_id = new_id()
        balances: Sequence[Balance] = ()
        if not (may_skip and (store_is_down or ledger.is_down(leg.root))):
            limits = caps.limits
            if idle or self.request.batch or self.route.is_strict:
                limits = self._limits(leg, caps, idle)
            estimate = partial(self._estimate, leg, caps.slot)
            hold = Hold(hold_id, caps.slot, leg.by_budget(self.amounts), estimate)
            try:
                taken, balances = ledger.reserve(leg.root, hold, limits, self)
            except StoreUnavailableError:
                if not may_skip:
                    raise
                return self._take_leg(leg, idle, store_is_down=True)
            if not taken:
                return self._shortfalls(leg, caps.readings(balances), limits, idle)
        self.parts = (*self.parts, Part(leg, caps, hold_id, balances))
        return []

    def _limits(self, leg: Leg, caps: Caps, idle: Sequence[OpenCall]) -> list[Limit]:
        """Each cap, less what this call needs, plus what idle calls hold but do not count as."""
        limits = []
        for (guard, cap), account in zip(caps.each, caps.accounts, strict=True):
            shares = [call.share(leg.ledger.identity, *account, guard.is_strict) for call in idle]
            excess = sum(held - counts_as for held, counts_as in shares)
            ceiling = _NO_CEILING if self.is_claimed_for else cap + excess - self._need(leg, guard)
            limits.append((*account, ceiling))
        return limits

    def _need(self, leg: Leg, guard: Guard) -> int:
        """Being under the cap is having room for the smallest amount."""
        payer = leg.payer_of[guard.budget.key]
        if guard.is_strict:
            return self.amounts[payer] or 1
        return self.amounts[payer] - self.worst[payer] + 1

    def _shortfalls(
        self, leg: Leg, readings: list[Reading], limits: list[Limit], idle: Sequence[OpenCall]
    ) -> list[Shortfall]:
        shortfalls = []
        for reading, (key, period, ceiling) in zip(readings, limits, strict=True):
            if (spare := ceiling - reading.spent - reading.reserved) < 0:
                need = self._need(leg, reading.guard)
                held = sum(call.share(leg.ledger.identity, key, period, True)[0] for call in idle)
                shortfalls.append(
                    Shortfall(reading, leg, need, spare + need, reading.reserved - held)
                )
        return shortfalls

    def _estimate(self, leg: Leg, slot: Slot) -> Entry:
        tallies = [
            quote.tally(Reply(self.expected_usage(quote), doubt="lapsed"))[0]
            for quote in self.quotes
        ]
        model, step = storable(self.request.model), storable(self.request.step)
        return leg.entry(slot, Booking(model, step, (), tallies, (), estimated=True))
