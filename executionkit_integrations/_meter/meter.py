"""One handler's rates and rules, apart from any framework."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Literal

from .._pricing.price_list import PriceList
from .._pricing.quote import Quote
from .._providers.tokens import Tokenizer
from .._tracker.budget import Budget, BudgetId
from .._tracker.check import Check, Payer, Stop, cap_reached
from .._tracker.notices import Notices
from .._tracker.route import routes_of
from .._tracker.tracker import CostTracker
from .._tracker.waits import Wait, Work, run_async, run_sync
from .._values.errors import BudgetError, StoreUnavailableError

Watch = Literal["calls", "all", "off"]

# The watcher, which is a layer above, adds the function that puts its wraps in place.
wrap_installers: list[Callable[[], None]] = []


class Meter(Payer):
    def __init__(
        self,
        budget: Budget,
        prices: PriceList,
        *,
        stop: Stop,
        watch: Watch,
        stream_usage: bool,
        labels: Mapping[str, str],
        max_wait: float,
        tokenizer: Tokenizer | None,
        tokenizer_margin: float | None,
        usage_advice: str,
    ) -> None:
        super().__init__(budget, stop)
        self.prices = prices
        self.watch = watch
        self.labels = labels
        self.stream_usage = stream_usage
        self.max_wait = max_wait
        self.tokenizer = tokenizer
        self.tokenizer_margin = tokenizer_margin
        self.usage_advice = usage_advice  # How to get exact figures in this framework.

    @property
    def uses_shared_store(self) -> bool:
        return self.budget.top.client.is_shared

    @property
    def budget_ids(self) -> Sequence[BudgetId]:
        return [budget.id for budget in self.budget.upwards()]

    def keep_watching(self) -> None:
        """Before calls go: another package may have taken our wraps off with its own patches."""
        if self.watch != "off":
            for install in wrap_installers:
                install()

    def is_free(self, model: str) -> bool:
        """Whether every rate of this model was given as 0."""
        return self.expected_quote(Quote(self.prices, model), model).is_free

    def expected_quote(self, asked: Quote, model: str, embedding: bool = False) -> Quote:
        """The price to reserve by. A free model is not free while a paid one answers for it."""
        served = self.budget.tree.history.paid_substitute(model)
        if served and asked.is_free and self.prices.listed(served):
            return Quote(self.prices, served, embedding)
        return asked

    def on(self, tracker: CostTracker) -> "Meter":
        """These rates and rules on another budget, for a handler that picks one for each call."""
        return _Picked(self, tracker._budget)

    def is_from(self, template: "Meter") -> bool:
        """Whether this is that handler's meter, or one that its budget function picked."""
        return self is template

    def check(self, what: str) -> None:
        """Refuse something that is not a model call, such as a tool, once a cap is reached."""
        run_sync(self.checking(what))

    async def acheck(self, what: str) -> None:
        await run_async(self.checking(what))

    def checking(self, what: str) -> Work[None]:
        """As `check`, for a caller that is itself such work."""
        try:
            error = yield from self._refusal_of(what)
        except StoreUnavailableError as failure:
            error = failure
        if error:
            notices = self._notices_of(error)
            yield Wait(notices.tell, notices.atell)
            if not self.is_observer:
                raise error

    def _refusal_of(self, what: str) -> Work[BudgetError | None]:
        checks: list[Check] = []
        for route in routes_of([self]):
            if not route.may_go_unchecked:
                checks += yield from route.read()
            elif not route.client.is_down(route.root):
                with suppress(StoreUnavailableError):
                    checks += yield from route.read()
        reached = [check for check in checks if check.is_reached]
        outcome = "went on, under stop='never'" if self.is_observer else "was not run"
        return cap_reached(reached, f"{what} {outcome}.") if reached else None

    def _notices_of(self, error: BudgetError) -> Notices:
        notices = Notices(self.uses_shared_store)
        for route in routes_of([self]):
            route.tell_of_refusal(error, [self], notices)
        return notices


class _Picked(Meter):
    """A handler's meter on the budget that its function picked. It shares its warnings."""

    def __init__(self, template: Meter, budget: Budget) -> None:
        vars(self).update(vars(template))
        self.budget = budget
        self._identity = (template, budget.id)

    def is_from(self, template: Meter) -> bool:
        return self._identity[0] is template

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Picked) and self._identity == other._identity

    def __hash__(self) -> int:
        return hash(self._identity)
