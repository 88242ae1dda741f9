"""How LangChain hands an event to its handlers."""

import inspect
import logging
import sys
from collections.abc import Callable
from types import MethodType
from typing import Any

from ..._values.errors import BudgetError
from .frames import CALLBACKS, is_in, stack

STARTS = ("on_chat_model_start", "on_llm_start")
_EVENTS = (*STARTS, "on_llm_new_token", "on_stream_event", "on_llm_end", "on_llm_error")
_ADAPTER = __name__.partition("._internals")[0]


def sync_or_async(plain: Callable[..., Any], awaited: Callable[..., Any]) -> Any:
    """A callback that is a coroutine function for LangChain's async dispatcher alone.

    The sync dispatcher would swallow a coroutine's error, and the async one must not be blocked.
    """

    def choose(listener: object) -> Any:
        reader = sys._getframe(1)
        is_awaited = reader.f_code.co_flags & inspect.CO_COROUTINE and is_in(reader, CALLBACKS)
        return MethodType(awaited if is_awaited else plain, listener)

    return property(choose)


def calling_manager() -> Any:
    """In any callback: the callback manager that is calling it, if one is."""
    for frame in stack():
        if frame.f_code.co_name in _EVENTS and is_in(frame, CALLBACKS):
            return frame.f_locals.get("self")
    return None


def go_ahead_of_rivals(listener: Any) -> bool:
    """In a start callback: hear the run's later events before handlers that might hide them.

    A rival is somebody else's handler that may raise. Returns whether the run has one.
    """
    handlers: list[Any] = getattr(calling_manager(), "handlers", [])
    rivals = [
        place
        for place, each in enumerate(handlers)
        if each.raise_error and not hasattr(each, "_start_chat")
    ]
    # The list is this run's own. The sync dispatcher is going through it, so only the handlers
    # that it has passed may move.
    ours = next((place for place, each in enumerate(handlers) if each is listener), 0)
    if rivals and rivals[0] < ours:
        handlers.insert(rivals[0], handlers.pop(ours))
    return bool(rivals)


def _is_worth_logging(record: logging.LogRecord) -> bool:
    """LangChain logs whatever a handler raises, but our refusals go on to the caller."""
    _, error, trace = sys.exc_info()
    callback = trace and trace.tb_next
    is_ours = callback and callback.tb_frame.f_globals.get("__package__") == _ADAPTER
    return not (is_ours and isinstance(error, BudgetError))


logging.getLogger(CALLBACKS).addFilter(_is_worth_logging)
