"""A cost that the user records by hand, such as a paid tool's."""

import time
from contextvars import ContextVar

from .._books.records import call_record
from .._values.labels import checked_labels
from .._values.money import Amount, to_units
from .._values.names import storable
from .._values.usage import Tally
from ..stores._types import Details
from .budget import Budget
from .check import Payer, cap_reached
from .client import new_id
from .notices import Notices
from .route import landed, routes_of
from .waits import Work

# Holds one item until a charge has been spared. Copies of the context share the list.
SPARED: ContextVar[list[bool] | None] = ContextVar("executionkit_spared_charge", default=None)


def record_charge(budget: Budget, amount: Amount, step: str, labels: object) -> Work[None]:
    if not isinstance(step, str):
        raise TypeError(f"step must be a str, not {type(step).__name__}.")
    tally = Tally(cost=to_units(amount, "amount"), calls=1)
    details = Details("charge", new_id(), time.time(), labels=checked_labels(labels))
    client = budget.top.client
    if client.owes_too_much and (failure := client.last_failure(budget.top.root)):
        raise failure
    notices = Notices(client.is_shared)
    return notices.tell_after(_book(Payer(budget), storable(step), tally, details, notices))


def _book(payer: Payer, step: str, tally: Tally, details: Details, notices: Notices) -> Work[None]:
    routes = routes_of([payer])
    details.budget = routes[0].named_budget
    for route in routes:
        charge = route.charge("", step, {payer: tally}, details)
        route.settle(route.entry_for(charge, details.id), notices)
    for route in routes:
        route.tell_subscribers(lambda _: call_record("", step, details, tally), notices)
    reached = yield from landed(routes)
    if not reached:
        return
    if spared := SPARED.get():
        spared.clear()
        return
    error = cap_reached(reached, "The charge that got there was recorded.")
    for route in routes:
        route.tell_of_refusal(error, [payer], notices)
    raise error
