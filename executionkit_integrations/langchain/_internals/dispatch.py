"""How LangChain hands an event to its handlers."""

import inspect
import logging
import sys
from collections.abc import Callable
from types import FrameType, MethodType
from typing import Any

from langchain_core.callbacks import BaseCallbackHandler, BaseCallbackManager, BaseRunManager

from ..._values.errors import BudgetError
from .frames import self_of, stack

MANAGERS = (BaseCallbackManager, BaseRunManager)

_ADAPTER = __name__.partition("._internals")[0]


class OurHandler(BaseCallbackHandler):
    """A handler whose errors stop the run, and that is called in the run's own context."""

    raise_error = True
    run_inline = True


def sync_or_async(plain: Callable[..., Any], awaited: Callable[..., Any]) -> Any:
    """A callback that is a coroutine function for LangChain's async dispatcher alone.

    The sync dispatcher would swallow a coroutine's error, and the async one must not be blocked.
    """

    def choose(listener: object) -> Any:
        return MethodType(awaited if _will_await(sys._getframe(1)) else plain, listener)

    return property(choose)


def _will_await(reader: FrameType) -> bool:
    """The async dispatcher is known by what it does, wherever it lives and whatever its name."""
    code = reader.f_code
    if not code.co_flags & inspect.CO_COROUTINE:
        return False
    is_langchains = str(reader.f_globals.get("__name__")).startswith("langchain_core.")
    return is_langchains or {"iscoroutinefunction", "run_inline"}.issubset(code.co_names)


def manager_in(frame: FrameType) -> Any:
    """The callback manager that is firing an event in this frame, if one is."""
    return self_of(frame, MANAGERS) if frame.f_code.co_name.startswith("on_") else None


def calling_manager() -> Any:
    """In any callback: the callback manager that is calling it, if one is."""
    for frame in stack():
        manager = manager_in(frame)
        if manager:
            return manager
    return None


def place_of(listener: object, handlers: list[Any]) -> int | None:
    return next((place for place, each in enumerate(handlers) if each is listener), None)


def go_ahead_of_rivals(listener: object, handlers: list[Any]) -> bool:
    """In a start callback: hear the run's later events before handlers that might hide them.

    A rival is somebody else's handler that may raise. Returns whether the run has one.
    """
    rivals = [
        place
        for place, each in enumerate(handlers)
        if each.raise_error and not isinstance(each, OurHandler)
    ]
    if not rivals:
        return False
    # The list is this run's own. The sync dispatcher is going through it, so only the handlers
    # that it has passed may move.
    ours = place_of(listener, handlers) or 0
    if rivals[0] < ours:
        handlers.insert(rivals[0], handlers.pop(ours))
    return True


def _is_worth_logging(record: logging.LogRecord) -> bool:
    """LangChain logs whatever a handler raises, but our refusals go on to the caller."""
    _, error, trace = sys.exc_info()
    if error is None or trace is None or trace.tb_next is None:
        return True
    is_ours = str(trace.tb_next.tb_frame.f_globals.get("__name__")).startswith(_ADAPTER)
    is_refusal = isinstance(error, BudgetError) or isinstance(error.__cause__, BudgetError)
    return not (is_ours and is_refusal)


logging.getLogger("langchain_core.callbacks.manager").addFilter(_is_worth_logging)
