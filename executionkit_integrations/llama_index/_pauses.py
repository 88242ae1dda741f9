"""Pauses a step of an agent's workflow. At the user's response, it is run again from its start."""

from contextvars import ContextVar
from typing import Any
from uuid import uuid4

from llama_index.core.workflow import HumanResponseEvent, InputRequiredEvent

from .._meter.agent import AgentRun, figures_of
from .._values.errors import BudgetError
from . import _memory

# The event that the running step handles. A pause is noted on it, and so is saved with it.
EVENT: ContextVar[Any] = ContextVar("executionkit_llama_index_step", default=None)
_PAUSE = "budget_pause"
_QUESTION = "budget_question"


async def pause_if_asked(run: AgentRun, context: Any, error: BudgetError) -> None:
    """A pause never returns."""
    if not run.pauses_at(error):
        return
    text = run.stop_with(error)
    await _memory.keep_a_copy(context)
    waiter = str(uuid4())
    EVENT.get()[_PAUSE] = [waiter, await context.store.get(_QUESTION, default=None)]
    event = InputRequiredEvent(prefix=text, reason=text, **figures_of(error))  # type: ignore[call-arg]
    await context.wait_for_event(HumanResponseEvent, waiter_event=event, waiter_id=waiter)


async def resume(context: Any) -> bool:
    """Whether the step is to run. After a pause it uses up the response, so as to run once."""
    event = EVENT.get()
    if not event.get(_PAUSE):
        return True
    waiter, question = event[_PAUSE]
    await context.wait_for_event(HumanResponseEvent, waiter_id=waiter)
    event[_PAUSE] = None
    if question != await context.store.get(_QUESTION, default=None):
        return False
    await _memory.restore(context)
    return True


async def abandon(context: Any) -> None:
    """A new question has come. Steps that are still paused would wake at its first response."""
    await context.store.set(_QUESTION, str(uuid4()))
