"""A cost that the user records by hand, such as a paid tool's."""

import asyncio
import time
from contextvars import ContextVar
from dataclasses import replace

from .._books.records import call_record
from .._values.errors import BudgetExceededError
from .._values.labels import checked_labels
from .._values.money import Amount, to_units
from .._values.names import storable
from .._values.records import CallRecord
from .._values.usage import Tally
from ..stores._types import Details, Entry
from .budget import Budget
from .check import Check, Payer, cap_reached
from .client import new_id
from .notices import Notices
from .route import Route, routes_of

# Holds one item until a charge has been spared. Copies of the context share the list.
SPARED: ContextVar[list[bool] | None] = ContextVar("executionkit_spared_charge", default=None)


class DirectCharge:
    def __init__(self, budget: Budget, amount: Amount, step: str, labels: object) -> None:
        if not isinstance(step, str):
            raise TypeError(f"step must be a str, not {type(step).__name__}.")
        self._tally = Tally(cost=to_units(amount, "amount"), calls=1)
        self._step = storable(step)
        self._payer = Payer(budget)
        self._routes = routes_of([self._payer])  # Only the last can be in a shared store.
        self._details = Details("charge", new_id(), time.time(), labels=checked_labels(labels))
        self._notices = Notices(budget.top.client.is_shared)
        client = budget.top.client
        if client.owes_too_much and (failure := client.last_failure(budget.top.root)):
            raise failure

    def record(self) -> None:
        reached = []
        for route in self._routes:
            reached += route.settle(self._entry_in(route), self._notices)
        error = self._announce(reached)
        self._notices.tell()
        if error:
            raise error

    async def arecord(self) -> None:
        reached = []
        try:
            for route in self._routes:
                reached += await route.asettle(self._entry_in(route), self._notices)
        except asyncio.CancelledError:
            self._announce([])  # The money is spent all the same.
            self._notices.tell()
            raise
        error = self._announce(reached)
        await self._notices.atell()
        if error:
            raise error

    def _entry_in(self, route: Route) -> Entry:
        details = replace(self._details, budget=route.named_budget)
        charge = route.charge("", self._step, {self._payer: self._tally}, details)
        return route.entry_for(charge, details.id)

    def _record(self, _: Payer) -> CallRecord:
        return call_record("", self._step, self._details, self._tally)

    def _announce(self, reached: list[Check]) -> BudgetExceededError | None:
        """Returns the error to raise, if a cap is now reached."""
        for route in self._routes:
            route.tell_subscribers(self._record, self._notices)
        if not reached:
            return None
        if spared := SPARED.get():
            spared.clear()
            return None
        error = cap_reached(reached, "The charge that got there was recorded.")
        for route in self._routes:
            route.tell_of_refusal(error, [self._payer], self._notices)
        return error
