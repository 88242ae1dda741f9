"""Pauses a step of an agent's workflow. At the user's response, it is run again from its start."""

from contextvars import ContextVar
from typing import Any
from uuid import uuid4

from llama_index.core.workflow import HumanResponseEvent, InputRequiredEvent

from .._meter.agent import figures_of
from .._meter.block import forget_refusals
from .._values.errors import BudgetExceededError
from . import _memory
from ._spans import BLOCK

# Where the context keeps the id of the running step's pause. Parallel tools each have their own.
KEY: ContextVar[str] = ContextVar("executionkit_llama_index_pause", default="")


def key_of(step: str, event: Any) -> str:
    return f"budget_pause_{step}_{getattr(event, 'tool_id', '').encode().hex()}"


async def pause(context: Any, text: str, error: BudgetExceededError) -> None:
    """Never returns."""
    forget_refusals(BLOCK.get())
    await _memory.keep_a_copy(context)
    waiter = str(uuid4())
    await context.store.set(KEY.get(), waiter)
    event = InputRequiredEvent(prefix=text, reason=text, **figures_of(error))  # type: ignore[call-arg]
    await context.wait_for_event(HumanResponseEvent, waiter_event=event, waiter_id=waiter)


async def resume(context: Any) -> None:
    """Use up the response to this step's last pause, or else a later one would run it again."""
    if waiter := await context.store.get(KEY.get(), default=None):
        await context.wait_for_event(HumanResponseEvent, waiter_id=waiter)
        await context.store.set(KEY.get(), None)
        await _memory.restore(context)
