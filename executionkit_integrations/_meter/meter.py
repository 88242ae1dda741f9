"""One handler's rates and rules, apart from any framework."""

from collections.abc import Sequence
from typing import Any, Literal, get_args

from .._pricing.price_list import PriceList
from .._providers.estimate import Tokenizer
from .._tracker.budget import Budget
from .._tracker.route import BudgetId, Route, tightest
from .._values.errors import StoreUnavailableError
from .._values.warn import WarnOnce

Stop = Literal["at_limit", "next_call", "before_limit"]
STOPS: tuple[Stop, ...] = get_args(Stop)


class Meter:
    def __init__(
        self,
        budget: Budget,
        prices: PriceList,
        stop: Stop,
        max_wait: float,
        tokenizer: Tokenizer | None,
        usage_advice: str,
    ) -> None:
        self.budget = budget
        self.ceiling: int | None = None
        self.prices = prices
        self.stop = stop
        self.is_strict = stop == "before_limit"
        self.max_wait = max_wait
        self.tokenizer = tokenizer
        self.usage_advice = usage_advice  # How to get exact figures in this framework.
        self.warn = WarnOnce()
        self._link()

    def _link(self) -> None:
        self.alone = (self,)  # The meters of a call that only this one sees.
        self.route = Route(self.alone)

    @property
    def uses_shared_store(self) -> bool:
        return self.route.slowest.is_shared

    @property
    def budget_ids(self) -> Sequence[BudgetId]:
        return self.route.budget_ids

    def check(self, what: str) -> None:
        """Refuse something that is not a model call, such as a tool, once a cap is reached."""
        reached = []
        for leg in self.route.legs:
            caps = leg.caps()
            may_skip = leg.ledger.is_shared and leg.tree.allows_when_down
            if not caps.each or (may_skip and leg.ledger.is_down(leg.root)):
                continue
            try:
                leg.ledger.flush(leg.root)
                totals = leg.ledger.store.read(leg.root, caps.accounts)
            except StoreUnavailableError:
                if may_skip:
                    continue
                raise
            reached += caps.reached([tally.cost for tally, _ in totals])
        if reached:
            raise tightest(reached).reached(f"{what} was not run.")

    async def acheck(self, what: str) -> None:
        try:
            await self.route.run(lambda: self.check(what), undo=lambda: None)
        except StoreUnavailableError:
            if not self.budget.tree.allows_when_down:
                raise

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name not in ("alone", "route")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._link()
