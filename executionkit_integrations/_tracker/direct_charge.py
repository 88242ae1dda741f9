"""A cost that the user records by hand, such as a paid tool's."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from datetime import UTC, datetime

from .._values.errors import BudgetExceededError
from .._values.money import Amount, to_decimal, to_units
from .._values.names import storable
from .._values.records import CallRecord
from .._values.usage import Tally, Usage
from .budget import Budget
from .check import Payer, cap_reached
from .client import new_id
from .notices import Notices
from .route import routes_of

# Holds one item until a charge has been spared. Copies of the context share the list.
_SPARED: ContextVar[list[bool] | None] = ContextVar("executionkit_spared_charge", default=None)


class DirectCharge:
    """It is made on the caller's thread, and may be settled on a store's."""

    def __init__(self, budget: Budget, amount: Amount, step: str) -> None:
        if not isinstance(step, str):
            raise TypeError(f"step must be a str, not {type(step).__name__}.")
        units = to_units(amount, "amount")
        self.notices = Notices(budget.top.client.is_shared)
        self._payer = Payer(budget)
        self._routes = routes_of([self._payer])
        self._tally = Tally(cost=units, calls=1)
        self._spared = _SPARED.get()
        self._record = CallRecord(
            model="",
            rate_key=None,
            step=storable(step),
            tags=(),
            usage=Usage(),
            cost=to_decimal(units),
            estimated=False,
            id=new_id(),
            time=datetime.fromtimestamp(time.time(), UTC),
        )

    def settle(self) -> BudgetExceededError | None:
        """Returns the error to raise, if a cap is now reached."""
        reached = []
        for route in self._routes:
            charge = route.charge("", self._record.step, {self._payer: self._tally})
            reached += route.settle(charge, self._record.id, self.notices)
        for route in self._routes:
            route.tell_subscribers(lambda _: self._record, self.notices)
        if not reached:
            return None
        if self._spared:
            self._spared.clear()
            return None
        error = cap_reached(reached, "The charge that got there was recorded.")
        for route in self._routes:
            route.tell_of_refusal(error, [self._payer], self.notices)
        return error


@contextmanager
def sparing_one_charge() -> Iterator[None]:
    """Here the first charge to reach a cap does not raise, so that a paid tool keeps its result."""
    token = _SPARED.set([True])
    try:
        yield
    finally:
        _SPARED.reset(token)
