"""What is counted already, so that one request is never counted twice in a budget.

That could happen in two ways. A transport or a gateway in this process passes a request on, or an
event that no wrap saw reports a request that the watcher saw.
"""

import weakref
from collections import OrderedDict, deque
from collections.abc import Hashable
from contextlib import AbstractContextManager
from contextvars import ContextVar
from typing import NamedTuple

from .._tracker.budget import BudgetId
from .._values.usage import CallUsage, is_passed_on
from .call import Call
from .threads import setting


class _Event(NamedTuple):
    model: str
    booked: deque[tuple[CallUsage | None, set[BudgetId]]]  # The calls since it started.


_MOST_OPEN_EVENTS = 8  # In one context. A start that is fired by hand may never get its end.
_MOST_CALLS_OF_AN_EVENT = 64
_MOST_ENDED_EVENTS = 1024

_PASSING_ON: ContextVar[weakref.ref[Call] | None] = ContextVar("executionkit_sending", default=None)
_OPEN_EVENTS: ContextVar[tuple[tuple[Hashable, _Event], ...]] = ContextVar(
    "executionkit_events", default=()
)
_ended_events: OrderedDict[Hashable, set[BudgetId]] = OrderedDict()


def passing_on(call: Call | None) -> AbstractContextManager[None]:
    """Requests sent in this block only forward this call's, so its budgets skip them."""
    return setting(_PASSING_ON, call and weakref.ref(call))


def budgets_around() -> set[BudgetId]:
    """The budgets of the call whose request this code is passing on, if any."""
    reference = _PASSING_ON.get()
    call = reference() if reference else None
    return call.budget_ids if call and call.is_open else set()


def event_started(event_id: Hashable, model: str) -> None:
    _ended_events.pop(event_id, None)
    others = [each for each in _OPEN_EVENTS.get() if each[0] != event_id]
    started = (event_id, _Event(model, deque(maxlen=_MOST_CALLS_OF_AN_EVENT)))
    _OPEN_EVENTS.set((*others, started)[-_MOST_OPEN_EVENTS:])


def note(call: Call) -> None:
    """A call has been booked, perhaps between an event's start and its end."""
    if call.reply:
        for _, event in _OPEN_EVENTS.get():
            event.booked.append((call.reply.total_usage, call.budget_ids))


def model_of_event(event_id: Hashable) -> str:
    """The model that an event's start named; "" if it was not heard."""
    event = dict(_OPEN_EVENTS.get()).get(event_id)
    return event.model if event else ""


def budgets_of_event(event_id: Hashable, usage: CallUsage | None) -> set[BudgetId]:
    """The budgets that have counted what an event's end reports. The caller adds its own.

    Several of our handlers may hear one end. With no id, each end counts.
    """
    budgets = _ended_events.setdefault(event_id, set()) if event_id else set()
    if len(_ended_events) > _MOST_ENDED_EVENTS:
        _ended_events.popitem(last=False)
    open_events = dict(_OPEN_EVENTS.get())
    booked = open_events.pop(event_id).booked if event_id in open_events else ()
    _OPEN_EVENTS.set(tuple(open_events.items()))
    if booked and is_passed_on(usage, [each for each, _ in booked]):
        budgets.update(*(ids for _, ids in booked))
    return budgets
