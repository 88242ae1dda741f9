"""The budgets that one call counts in, grouped by store, and how a cost is booked in them."""

import itertools
from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple, Protocol

from .._values.errors import BudgetExceededError
from .._values.money import format_amount, to_decimal, to_float
from .._values.periods import Slot
from .._values.records import CallRecord
from .._values.usage import Tally
from ..stores._base import Account, Entry, Limit
from .budget import Budget, caps_edition
from .ledger import Ledger, Settlement, T, process
from .listeners import call_each, listening_to

BudgetId = tuple[str, str]  # A store's identity and a budget's key. It keeps neither alive.

_serial = itertools.count()


def new_id() -> str:
    return f"{process.name}{next(_serial):x}"


class Payer(Protocol):
    """A handler, as far as budgets are concerned."""

    budget: Budget
    ceiling: int | None  # A cap of its own on that budget.
    is_strict: bool


class Guard(NamedTuple):
    """One payer's view of one budget's cap."""

    budget: Budget
    payer: int  # Its place among the route's payers.
    limited_by: Payer | None  # The payer, if this is its own budget: its ceiling applies.
    is_strict: bool  # Whether a call's whole worst case must fit.

    def cap(self) -> int | None:
        cap = self.budget.cap
        if self.limited_by is None or (ceiling := self.limited_by.ceiling) is None:
            return cap
        return ceiling if cap is None else min(cap, ceiling)


class Reading(NamedTuple):
    """A cap, and the balance that was found under it."""

    guard: Guard
    slot: Slot
    cap: int
    spent: int
    reserved: int = 0

    def exceeded(self, message: str) -> BudgetExceededError:
        """The error whose message goes on from the budget's name."""
        budget = self.guard.budget
        resets_at = budget.resets_at(self.slot)
        renews = f" It renews at {resets_at.isoformat(' ', 'minutes')}." if resets_at else ""
        return BudgetExceededError(
            f"{budget.title()} {message}{renews}",
            budget=budget.name,
            max_cost=to_float(self.cap),
            spent=to_float(self.spent),
            resets_at=resets_at,
        )

    def reached(self, outcome: str) -> BudgetExceededError:
        return self.exceeded(
            f"has spent {format_amount(self.spent)} of max_cost={format_amount(self.cap)}. "
            f"{outcome} Raise max_cost to go on."
        )


def tightest(readings: Sequence[Reading]) -> Reading:
    return min(readings, key=lambda reading: reading.cap - reading.spent)


class Booking(NamedTuple):
    """What a call cost, by each payer's rates."""

    model: str
    step: str
    tags: Sequence[str]
    tallies: Sequence[Tally]
    rate_keys: Sequence[str | None]
    estimated: bool


class Caps:
    """The caps on one leg, for as long as the hour and the caps stay the same."""

    __slots__ = ("accounts", "each", "edition", "limits", "lowest", "slot")

    def __init__(self, guards: Sequence[Guard], slot: Slot) -> None:
        self.edition = caps_edition.mark
        self.slot = slot
        self.each = [(guard, cap) for guard in guards if (cap := guard.cap()) is not None]
        self.lowest = min([cap for _, cap in self.each], default=0)
        self.accounts = [guard.budget.account(slot) for guard, _ in self.each]
        # That something is left under each: all that the first two modes ask of a call.
        self.limits: list[Limit] = [
            (*guard.budget.account(slot), cap - 1) for guard, cap in self.each
        ]

    def readings(self, balances: Sequence[Sequence[int]]) -> list[Reading]:
        pairs = zip(self.each, balances, strict=False)
        return [Reading(guard, self.slot, cap, *balance) for (guard, cap), balance in pairs]

    def reached(self, spent: Sequence[int]) -> list[Reading]:
        readings = self.readings([(total,) for total in spent])
        return [reading for reading in readings if reading.spent >= reading.cap]


class Leg:
    """The route's budgets in one tree of one store. They change together, atomically."""

    def __init__(self, budget: Budget) -> None:
        self.ledger = budget.ledger
        self.root = budget.root
        self.tree = budget.tree
        self.payer_of: dict[str, int] = {}  # By budget key: whose rates it is charged at.
        self.guards: list[Guard] = []
        self.hourly = False
        self._caps: Caps | None = None

    def caps(self) -> Caps:
        caps, slot = self._caps, self.tree.calendar.now()
        if caps is None or caps.slot is not slot or caps.edition is not caps_edition.mark:
            caps = self._caps = Caps(self.guards, slot)
        return caps

    def by_budget(self, by_payer: Sequence[T]) -> list[tuple[str, T]]:
        pairs = []
        for key, payer in self.payer_of.items():
            pairs.append((key, by_payer[payer]))
        return pairs

    def entry(self, slot: Slot, booking: Booking) -> Entry:
        labels: Sequence[object] = ()
        if self.ledger.is_shared:
            labels = [(each.key, each.label) for each, *_ in self.guards if each.label]
        keep_until = slot.hour + self.tree.retention_seconds
        tallies = self.by_budget(booking.tallies)
        return Entry(slot, self.hourly, keep_until, booking.model, booking.step, tallies, labels)

    def release(self, hold_id: str) -> None:
        self.ledger.settle(Settlement(self.root, hold_id, self.payer_of, None))

    def settle(self, slot: Slot, hold_id: str, booking: Booking) -> list[Reading] | None:
        """Returns the caps that are now reached, or None if the settle will land later."""
        # A cap is judged in the present period, though the cost belongs to the one it began in.
        caps = self.caps()
        watch, then = caps.accounts, None
        if self.ledger.listeners is not None:
            then = self._watch_alerts(slot, watch := list(watch))
        entry = self.entry(slot, booking)
        spent = self.ledger.settle(
            Settlement(self.root, hold_id, self.payer_of, entry, watch, then)
        )
        if spent and max(spent) >= caps.lowest:
            return caps.reached(spent)
        return None if spent is None else []

    def tell_subscribers(self, booking: Booking) -> None:
        for key, payer in self.payer_of.items():
            callbacks = []
            for listeners in listening_to(self.ledger, key):
                for callback in listeners.subscribers.values():
                    if callback not in callbacks:
                        callbacks.append(callback)
            if callbacks:
                tally = booking.tallies[payer]
                record = CallRecord(
                    model=booking.model,
                    rate_key=booking.rate_keys[payer],
                    step=booking.step,
                    tags=tuple(booking.tags),
                    usage=tally.usage,
                    cost=to_decimal(tally.cost),
                    estimated=booking.estimated or tally.estimated > 0,
                )
                call_each(callbacks, record)

    def _watch_alerts(self, slot: Slot, watch: list[Account]) -> Callable[[list[int]], None]:
        first = len(watch)
        alerting = [
            each for key in self.payer_of for each in listening_to(self.ledger, key) if each.alerts
        ]
        watch += [listeners.budget.account(slot) for listeners in alerting]

        def check(spent: list[int]) -> None:
            for listeners, total in zip(alerting, spent[first:], strict=True):
                listeners.check_alerts(slot, total)

        return check


class Route:
    """Every budget that some payers lead to, once, charged at the rates of the last to do so."""

    def __init__(self, payers: Sequence[Payer], skipped: Collection[BudgetId] = ()) -> None:
        legs: dict[tuple[bool, str, str], Leg] = {}
        for index, payer in enumerate(payers):
            for budget in (payer.budget, *payer.budget.ancestors):
                if (budget.ledger.identity, budget.key) in skipped:
                    continue
                where = (budget.ledger.is_shared, budget.ledger.identity, budget.root)
                leg = legs.get(where) or legs.setdefault(where, Leg(budget))
                leg.payer_of[budget.key] = index
                limited_by = payer if budget is payer.budget else None
                leg.guards.append(Guard(budget, index, limited_by, payer.is_strict))
                leg.hourly |= budget.per == "hour"
        # Memory first, where a refusal costs no round trip.
        self.legs = [legs[where] for where in sorted(legs)]
        self.slowest: Ledger = self.legs[-1].ledger if legs else payers[0].budget.ledger
        self.budget_ids: tuple[BudgetId, ...] = tuple(
            (leg.ledger.identity, key) for leg in self.legs for key in leg.payer_of
        )
        self.paying = {payer for leg in self.legs for payer in leg.payer_of.values()}
        self.is_strict = any(payer.is_strict for payer in payers)

    async def run(self, work: Callable[[], T], undo: Callable[[], object] | None = None) -> T:
        return await self.slowest.run(work, undo)
