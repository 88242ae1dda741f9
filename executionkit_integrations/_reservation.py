"""One call's holds in all its budgets: taken all or none."""

import threading
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

from ._errors import StoreUnavailableError
from ._ledger import OpenCall
from ._meter import Meter
from ._names import storable
from ._periods import Slot
from ._quote import Quote
from ._request import Request
from ._route import Booking, Leg, Reading, Route, new_id
from ._usage import CallUsage
from .stores._base import Entry, Hold

STALL_SECONDS = 3.0  # A stream that is silent for this long may have lost its reader.


class Part(NamedTuple):
    """The hold in one leg."""

    leg: Leg
    slot: Slot
    hold_id: str
    readings: list[Reading]


class Shortfall(NamedTuple):
    """A cap under which the call does not fit."""

    reading: Reading
    leg: Leg
    need: int
    room: int  # What is left, with idle calls counted as they should be.
    active: int  # What is held by calls that can be waited for.


class Reservation:
    """The part of a call that is about holding money. `Admission` decides when to take it."""

    def __init__(self, request: Request, meters: Sequence[Meter]) -> None:
        self.parts: list[Part] = []
        self.thread = threading.get_ident()
        self.task: object = None
        self.progress_at = time.monotonic()
        self.chunks = 0
        self.running_output = 0  # The tokens streamed, when last counted.
        # An adapter that can tell whether a stream's reader has stopped sets this.
        self.is_reader_away: Callable[[], bool] | None = None
        self.worst: list[int] = []
        self.amounts: list[int] = []
        self.place_in_batch = 0
        self.is_claimed_for = False
        if batch := request.batch:
            self.place_in_batch = batch.started
            batch.started += 1
        self._plan(request, meters)

    def _plan(self, request: Request, meters: Sequence[Meter]) -> None:
        self.request = request
        self.meters = meters
        self.route = meters[0].route if len(meters) == 1 else Route(meters)
        self.quotes = [Quote(meter, request) for meter in meters]
        self.replies = meters[-1].budget.tree.replies
        # The limit that the reservation covers. If `is_lowered`, the adapter must send it.
        self.output_limit = request.output_limit or self.replies.assumed_limit(request.model)
        self.is_lowered = False

    def expected_usage(self, quote: Quote) -> CallUsage:
        output = min(self.replies.mean(self.request.model), self.output_limit)
        return quote.usage_with(max(output * self.request.choices, self.running_output))

    def expected_cost(self, payer: int) -> int:
        quote = self.quotes[payer]
        return quote.cost_of(self.expected_usage(quote))

    def take(
        self, claims: Sequence[int] | None = None, idle: Sequence[OpenCall] = (), skip: bool = False
    ) -> list[Shortfall]:
        """Hold the worst case if it fits. If not, hold nothing and say where it does not.

        Args:
            claims: By payer, more room to ask for and to hold.
            idle: Open calls that cannot finish while this one waits.
            skip: Leave out stores that may be left out when they are down.
        """
        paying = self.route.paying
        self.worst = self.amounts = [
            quote.worst_case(self.output_limit) if index in paying else 0
            for index, quote in enumerate(self.quotes)
        ]
        if claims:
            self.amounts = [worst + claim for worst, claim in zip(self.worst, claims, strict=True)]
        self.progress_at = time.monotonic()
        try:
            for leg in self.route.legs:
                if shortfalls := self._take_leg(leg, idle, skip):
                    self.drop()
                    return shortfalls
        except BaseException:
            self.drop()
            raise
        return []

    def drop(self) -> None:
        parts, self.parts = self.parts, []
        for part in parts:
            part.leg.release(part.hold_id)

    def is_stalled(self, now: float) -> bool:
        if now - self.progress_at < STALL_SECONDS:
            return False
        return self.is_reader_away() if self.is_reader_away else self.chunks > 0

    def share(self, store: str, budget: str, period: str, in_full: bool) -> tuple[int, int]:
        for leg, slot, _, _ in self.parts:
            if leg.ledger.identity == store and budget in leg.payer_of and period in slot.periods:
                payer = leg.payer_of[budget]
                worst = self.worst[payer]
                counts_as = worst if in_full else min(worst, self.expected_cost(payer))
                return self.amounts[payer], counts_as
        return 0, 0

    def _take_leg(self, leg: Leg, idle: Sequence[OpenCall], skip: bool) -> list[Shortfall]:
        ledger = leg.ledger
        slot = leg.tree.calendar.now()
        may_skip = ledger.is_shared and leg.tree.allows_when_down
        if may_skip and (skip or ledger.is_down(leg.root)):
            self.parts.append(Part(leg, slot, new_id(), []))
            return []
        amounts = self.amounts
        limits, terms = [], []
        for guard in leg.guards:
            if (cap := guard.cap()) is None:
                continue
            key, period = guard.budget.account(slot)
            payer = leg.payer_of[key]
            is_strict = self.meters[guard.payer].is_strict
            # "Less than the cap" is "room for the smallest amount".
            need = (amounts[payer] or 1) if is_strict else amounts[payer] - self.worst[payer] + 1
            idle_held = excess = 0
            for call in idle:
                held, counts_as = call.share(ledger.identity, key, period, is_strict)
                idle_held += held
                excess += held - counts_as
            limits.append((key, period, cap + excess - need))
            terms.append((guard, cap, need, excess, idle_held))
        by_budget = [(key, amounts[payer]) for key, payer in leg.payer_of.items()]
        hold = Hold(new_id(), slot, by_budget, partial(self._estimate, leg, slot))
        try:
            if self.is_claimed_for:
                limits = [(key, period, _NO_CEILING) for key, period, _ in limits]
            taken, balances = ledger.reserve(leg.root, hold, limits, self)
        except StoreUnavailableError:
            if not may_skip:
                raise
            return self._take_leg(leg, idle, skip=True)
        readings = [
            Reading(term[0], slot, term[1], *balance)
            for term, balance in zip(terms, balances, strict=True)
        ]
        if taken:
            self.parts.append(Part(leg, slot, hold.id, readings))
            return []
        return [
            Shortfall(reading, leg, need, room, reading.reserved - idle_held)
            for reading, (_, cap, need, excess, idle_held) in zip(readings, terms, strict=True)
            if (room := cap + excess - reading.spent - reading.reserved) < need
        ]

    def _estimate(self, leg: Leg, slot: Slot) -> Entry:
        tallies = [quote.tally(self.expected_usage(quote), "", True)[0] for quote in self.quotes]
        model, step = storable(self.request.model), storable(self.request.step)
        return leg.entry(slot, Booking(model, step, (), tallies, (), estimated=True))


_NO_CEILING = 8 * 10**27
