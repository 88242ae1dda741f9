"""The budgets that one call counts in, grouped so that each group changes atomically."""

import itertools
import time
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace

from .._values.errors import BudgetError, StoreUnavailableError
from .._values.names import path_of
from .._values.records import CallRecord
from .._values.usage import Tally
from ..stores._types import OPEN, SETTLED, Balance, Charge, Details, Entry, Limit, Write
from .budget import Budget, BudgetId
from .check import Check, Payer
from .client import OpenCall, new_id
from .listeners import Listeners, callbacks_for, listening_to
from .notices import Notices
from .waits import Wait, Work

_numbers = itertools.count()


class Route:
    """One call's budgets in one tree of one store, and the hold that it has in them."""

    def __init__(self, budget: Budget) -> None:
        self.client = budget.client
        self.root = budget.root
        self.tree = budget.tree
        self.slot = self.tree.calendar.now()  # A cost belongs to the period in which it began.
        self.members: list[tuple[Budget, Payer]] = []  # Each budget, with each payer under it.
        self.payer_of: dict[str, Payer] = {}  # By budget key: whose rates it is charged at.
        self.hold: Entry | None = None
        self.checks: list[Check] = []  # As they stood when the call last asked for room.
        self._number = next(_numbers)
        self._reserved_at = 0.0
        self._landing: Wait | None = None  # For its latest settle or release.
        self._booking: _Booking | None = None

    @property
    def may_go_unchecked(self) -> bool:
        """Whether every payer lets a call go while the store is unavailable."""
        can_owe = self.client.is_shared and not self.client.owes_too_much
        return all(
            payer.is_observer or (can_owe and budget.tree.allows_when_down)
            for budget, payer in self.members
        )

    @property
    def named_budget(self) -> str | None:
        """The key of the innermost named budget through which the call comes here."""
        _, payer = self.members[-1]
        return payer.budget.named

    def new_checks(self) -> list[Check]:
        """The caps of the present period. Any named budget may have one in the store."""
        slot = self.tree.calendar.now()
        checks = []
        for budget, payer in self.members:
            priced_by = self.payer_of[budget.key]
            if budget.name is not None or budget.max_cost is not None:
                checks.append(Check(budget, payer, priced_by, slot, budget.max_cost))
            if budget is payer.budget and payer.ceiling is not None:
                checks.append(Check(budget, payer, priced_by, slot, payer.ceiling, is_ceiling=True))
        return checks

    def read(self) -> Work[list[Check]]:
        """The caps of the present period, with their balances."""
        checks = self.new_checks()
        if checks:
            accounts = [check.budget.account(check.slot) for check in checks]
            _fill_in(checks, (yield from self.client.read(self.root, accounts)))
        return checks

    def reserve(
        self, amounts: Mapping[Payer, int], estimate: Callable[[], Charge] | None, call: OpenCall
    ) -> Work[bool]:
        """Take a hold if all of `checks` have room, and fill in their balances either way.

        Args:
            estimate: What to book if the hold outlives its lease. None releases it at no cost.
        """
        by_budget = {key: amounts[payer] for key, payer in self.payer_of.items()}
        self._reserved_at = time.time()
        # Noted before it is sent, so that a call that is interrupted here can still release it.
        self.hold = Entry(new_id(), self.root, self.slot, by_budget, OPEN, estimate=estimate)
        limits = [check.limit() for check in self.checks]
        try:
            verdict, balances = yield from self.client.reserve(self.hold, limits, call)
        except StoreUnavailableError:
            self.hold = None
            raise
        is_taken = verdict == "done"
        if not is_taken:
            self.hold = None
        _fill_in(self.checks, balances)
        return is_taken

    def release(self) -> None:
        if self.hold:
            # Only a memory store in another process raises here.
            with suppress(StoreUnavailableError):
                self._landing = self.client.settle(Write(self.root, self.hold.settled(None)))
            self.hold = None

    def charge(
        self, model: str, step: str, tallies: Mapping[Payer, Tally], details: Details | None = None
    ) -> Charge:
        """With no `details`, it is a hold's estimate, and the journal gets only what is known."""
        details = details or Details("call", new_id(), self._reserved_at, self.named_budget, model)
        hourly, row_seconds, call_seconds = False, 0, 0
        for budget, _ in self.members:  # They may come from trackers with different settings.
            hourly = hourly or budget.per == "hour"
            row_seconds = max(row_seconds, budget.tree.retention_seconds)
            call_seconds = max(call_seconds, budget.tree.call_retention_seconds)
        return Charge(
            model=model,
            step=step,
            tallies={key: tallies[payer] for key, payer in self.payer_of.items()},
            hourly=hourly,
            rows_until=self.slot.hour + row_seconds,
            entry_until=self.slot.hour + min(call_seconds, row_seconds),
            details=details,
        )

    def entry_for(self, charge: Charge, charge_id: str) -> Entry:
        """The entry that books a charge in place of the hold, if there is one.

        Args:
            charge_id: Makes a repeat harmless where there is no hold, whose id does that.
        """
        if self.hold:
            return self.hold.settled(charge)
        return Entry(f"{charge_id}-{self._number:x}", self.root, self.slot, {}, SETTLED, charge)

    def settle(self, entry: Entry, notices: Notices, earlier: Entry | None = None) -> None:
        """Book an entry. This never waits, and `landed` does.

        Args:
            notices: Gets the alerts that it makes due.
            earlier: The revision that it corrects, if any.
        """
        self._booking = booking = _Booking(self, entry, earlier, notices)
        self._landing = self.client.settle(booking.write, booking.on_landing)

    def tell_subscribers(self, record_for: Callable[[Payer], CallRecord], notices: Notices) -> None:
        for key, payer in self.payer_of.items():
            if callbacks := callbacks_for((self.client.identity, key), "call"):
                notices.add(callbacks, replace(record_for(payer), budget=self._path_under(key)))

    def tell_of_refusal(
        self, error: BudgetError, payers: Collection[Payer], notices: Notices
    ) -> None:
        """Tell the listeners of the budgets that these payers spend in."""
        for budget_id in dict.fromkeys(each.id for each, payer in self.members if payer in payers):
            notices.add(callbacks_for(budget_id, "refusal"), error)

    def _path_under(self, key: str) -> str | None:
        """The innermost named budget through which the call reaches the budget of this key."""
        named = [
            budget
            for member, payer in self.members
            if member.key == key
            for budget in payer.budget.upwards()
            if budget.name is not None
        ]
        return path_of(max(named, key=lambda each: len(each.ancestors)).key) if named else None


class _Booking:
    """One settle: what to ask of the store, and what its answer means."""

    def __init__(self, route: Route, entry: Entry, earlier: Entry | None, notices: Notices) -> None:
        self._checks_at_start = route.checks
        self._has_landed = False
        self._entry = entry
        self._earlier = earlier
        self._notices = notices
        # A cap is judged in the present period, though the cost belongs to the one it began in.
        self._checks = route.new_checks()
        limits = [check.limit() for check in self._checks]  # With no need, they only read.
        self._alerting: list[Listeners] = []
        for key in route.payer_of:
            for listeners in listening_to((route.client.identity, key)):
                if listeners.alerts:
                    self._alerting.append(listeners)
                    limits.append(Limit(*listeners.budget.account(entry.slot), None, None))
        self.write = Write(route.root, entry, limits)
        # A correction must not bring back a budget that was forgotten.
        if route.client.is_shared and not earlier:
            self._add_labels(route)

    def on_landing(self, balances: list[Balance]) -> None:
        _fill_in(self._checks, balances)
        self._has_landed = True
        for listeners, balance in zip(self._alerting, balances[len(self._checks) :], strict=True):
            added = self._added(listeners.budget).cost
            self._notices.add_alerts(listeners, self._entry.slot, added, balance)

    def caps_reached(self) -> list[Check]:
        checks = self._checks
        if not self._has_landed:
            # The store is slow to answer, so go by what it said at the start, plus this cost.
            checks = [check.after(self._added(check.budget)) for check in self._checks_at_start]
        return [check for check in checks if check.is_reached]

    def _add_labels(self, route: Route) -> None:
        labels, defaults = {}, {}
        for budget, _ in route.members:
            if budget.label and budget.may_replace_label:
                labels[budget.key] = budget.label
            elif budget.label:
                defaults[budget.key] = budget.label
        self.write.labels, self.write.default_labels = labels, defaults

    def _added(self, budget: Budget) -> Tally:
        share = self._entry.tallies[budget.key]
        return share.minus(self._earlier.tallies[budget.key]) if self._earlier else share


def landed(routes: Iterable[Route]) -> Work[list[Check]]:
    """Wait for what these routes last settled or released. Gives the caps that this reached."""
    reached = []
    for route in routes:
        landing, booking = route._landing, route._booking
        route._landing = route._booking = None
        if landing:
            yield landing
        if booking:
            reached += booking.caps_reached()
    return reached


def routes_of(payers: Sequence[Payer], skipped: Collection[BudgetId] = ()) -> list[Route]:
    """Every budget that the payers lead to, once, charged at the rates of the last to do so."""
    routes: dict[tuple[bool, str, str], Route] = {}
    for payer in payers:
        for budget in payer.budget.upwards():
            if budget.id in skipped:
                continue
            where = (budget.client.is_shared, budget.client.identity, budget.root)
            route = routes.get(where) or routes.setdefault(where, Route(budget))
            route.members.append((budget, payer))
            route.payer_of[budget.key] = payer
    # Memory comes first, because a refusal there costs no round trip.
    return [routes[where] for where in sorted(routes)]


def _fill_in(checks: Sequence[Check], balances: Sequence[Balance]) -> None:
    for check, balance in zip(checks, balances, strict=False):
        check.balance = balance
