"""The budgets that one call counts in, grouped so that each group changes atomically."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial

from .._report.budgets import path_of
from .._values.errors import BudgetError, StoreUnavailableError
from .._values.records import CallRecord
from .._values.usage import Tally
from ..stores._types import Account, Balance, Charge, Hold
from .budget import Budget, BudgetId
from .check import Check, Payer
from .client import OpenCall, Settlement, new_id
from .listeners import Callback, Callbacks, Listeners, listening_to
from .notices import Notices


class Route:
    """One call's budgets in one tree of one store, and the hold that it has in them."""

    def __init__(self, budget: Budget) -> None:
        self.client = budget.client
        self.root = budget.root
        self.tree = budget.tree
        self.slot = self.tree.calendar.now()  # A cost belongs to the period in which it began.
        self.members: list[tuple[Budget, Payer]] = []  # Each budget, with each payer under it.
        self.payer_of: dict[str, Payer] = {}  # By budget key: whose rates it is charged at.
        self.hold: Hold | None = None
        self.checks: list[Check] = []  # As they stood when the call last asked for room.

    @property
    def may_go_unchecked(self) -> bool:
        """Whether every payer lets a call go while the store is unavailable."""
        return all(
            payer.is_observer or (self.client.is_shared and budget.tree.allows_when_down)
            for budget, payer in self.members
        )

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

    def read(self) -> list[Check]:
        """The caps of the present period, with their balances."""
        checks = self.new_checks()
        if checks:
            _fill_in(checks, self.client.read(self.root, _accounts_of(checks)))
        return checks

    def reserve(
        self, amounts: Mapping[Payer, int], estimate: Callable[[], Charge], call: OpenCall
    ) -> bool:
        """Take a hold if all of `checks` have room, and fill in their balances either way."""
        by_budget = {key: amounts[payer] for key, payer in self.payer_of.items()}
        # Noted before it is sent, so that a call that is interrupted here can still release it.
        self.hold = Hold(new_id(), self.root, self.slot, by_budget, estimate)
        limits = [check.limit() for check in self.checks]
        is_taken, balances = self.client.reserve(self.hold, limits, call)
        if not is_taken:
            self.hold = None
        _fill_in(self.checks, balances)
        return is_taken

    def release(self) -> None:
        if self.hold:
            # Only a memory store in another process raises here, and it never took the hold.
            with suppress(StoreUnavailableError):
                self.client.settle(Settlement(self.root, self.hold.id, self.hold, None))
            self.hold = None

    def charge(self, model: str, step: str, tallies: Mapping[Payer, Tally]) -> Charge:
        by_budget, labels = {}, {}
        hourly, retention = False, 0
        for budget, _ in self.members:
            by_budget[budget.key] = tallies[self.payer_of[budget.key]]
            if self.client.is_shared and budget.label:
                labels[budget.key] = budget.label
            hourly = hourly or budget.per == "hour"
            retention = max(retention, budget.tree.retention_seconds)
        return Charge(self.slot, hourly, self.slot.hour + retention, model, step, by_budget, labels)

    def settle(self, charge: Charge, charge_id: str, notices: Notices) -> list[Check]:
        """Book a charge in place of the hold, if there is one. Returns the caps now reached.

        Args:
            charge_id: Makes a repeat harmless where there is no hold, whose id does that.
            notices: Gets the alerts that are now due.
        """
        # A cap is judged in the present period, though the cost belongs to the one it began in.
        checks = self.new_checks()
        accounts, on_late = _accounts_of(checks), None
        alerting = self._alerting() if self.client.listeners else None
        if alerting:
            accounts += [listeners.budget.account(charge.slot) for listeners in alerting]
            if self.client.is_shared:
                on_late = notices.later(partial(_note_alerts, alerting, charge))
        settled_id = self.hold.id if self.hold else charge_id
        balances = self.client.settle(
            Settlement(self.root, settled_id, self.hold, charge, accounts, on_late)
        )
        if balances is None:
            # The store is slow to answer, so go by what it said at the start, plus this charge.
            checks = [check.after(charge.tallies[check.budget.key]) for check in self.checks]
        else:
            _fill_in(checks, balances)
            if alerting:
                _note_alerts(alerting, charge, balances, notices)
        return [check for check in checks if check.is_reached]

    def tell_subscribers(self, record_for: Callable[[Payer], CallRecord], notices: Notices) -> None:
        if not self.client.listeners:
            return
        for key, payer in self.payer_of.items():
            listening = listening_to(self.client, key)
            callbacks = _each_once(listeners.of_calls for listeners in listening)
            if callbacks:
                notices.add(callbacks, replace(record_for(payer), budget=self._path_under(key)))

    def tell_of_refusal(
        self, error: BudgetError, payers: Collection[Payer], notices: Notices
    ) -> None:
        """Tell the listeners of the budgets that these payers spend in."""
        for key in dict.fromkeys(budget.key for budget, payer in self.members if payer in payers):
            listening = listening_to(self.client, key)
            notices.add(_each_once(listeners.of_refusals for listeners in listening), error)

    def _alerting(self) -> list[Listeners]:
        listening = (each for key in self.payer_of for each in listening_to(self.client, key))
        return [listeners for listeners in listening if listeners.alerts]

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


def routes_of(payers: Sequence[Payer], skipped: Collection[BudgetId] = ()) -> list[Route]:
    """Every budget that the payers lead to, once, charged at the rates of the last to do so."""
    routes: dict[tuple[bool, str, str], Route] = {}
    for payer in payers:
        for budget in payer.budget.upwards():
            if skipped and budget.id in skipped:
                continue
            where = (budget.client.is_shared, budget.client.identity, budget.root)
            route = routes.get(where) or routes.setdefault(where, Route(budget))
            route.members.append((budget, payer))
            route.payer_of[budget.key] = payer
    if len(routes) < 2:
        return list(routes.values())
    # Memory comes first, because a refusal there costs no round trip.
    return [routes[where] for where in sorted(routes)]


def _each_once(groups: Iterable[Callbacks]) -> list[Callback]:
    """One function may have been given to several tracker objects of the same budget."""
    callbacks: list[Callback] = []
    for group in groups:
        for callback in group:
            if callback not in callbacks:  # Not a set, as a callback need not be hashable.
                callbacks.append(callback)
    return callbacks


def _note_alerts(
    alerting: list[Listeners], charge: Charge, balances: list[Balance], notices: Notices
) -> None:
    """The last of the balances are those of the budgets that have alerts."""
    for listeners, balance in zip(alerting, balances[-len(alerting) :], strict=True):
        notices.add_alerts(listeners, charge, balance)


def _accounts_of(checks: Sequence[Check]) -> list[Account]:
    return [check.budget.account(check.slot) for check in checks]


def _fill_in(checks: Sequence[Check], balances: Sequence[Balance]) -> None:
    for check, balance in zip(checks, balances, strict=False):
        check.balance = balance
