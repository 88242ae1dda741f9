"""All that leans on how LangChain is written. tests/langchain/test_internals.py pins each.

Callbacks are told neither which model calls them nor whether they may await, but the stack shows.
"""

import inspect
import sys
import traceback
from collections.abc import Callable, Iterator
from types import FrameType, MethodType
from typing import Any

_CALLBACKS = "langchain_core.callbacks.manager"
_MODELS = ("langchain_core.language_models.chat_models", "langchain_core.language_models.llms")
_SENDING = ("_generate", "_agenerate", "_stream", "_astream", "_call", "_acall")
_MOST_FRAMES_TO_THE_MODEL = 16


def sync_or_async(plain: Callable[..., Any], awaited: Callable[..., Any]) -> Any:
    """A callback that is a coroutine function for LangChain's async dispatcher alone.

    The sync dispatcher would swallow a coroutine's error, and the async one must not be blocked.
    """

    def choose(listener: object) -> Any:
        reader = sys._getframe(1)
        is_awaited = reader.f_code.co_flags & inspect.CO_COROUTINE and _is_in(reader, _CALLBACKS)
        return MethodType(awaited if is_awaited else plain, listener)

    return property(choose)


def calling_model() -> tuple[Any, dict[str, Any]]:
    """In a start callback: the model, and the keywords that it was called with."""
    for frame in _stack(_MOST_FRAMES_TO_THE_MODEL):
        if _is_in(frame, *_MODELS):
            return frame.f_locals.get("self"), frame.f_locals.get("kwargs", {})
    return None, {}


def is_inside_a_model() -> bool:
    """In a start callback: whether this call is made by another model's own code."""
    return any(
        frame.f_code.co_name in _SENDING and hasattr(type(frame.f_locals.get("self")), "_llm_type")
        for frame in _stack(None)
    )


def reader_watch() -> Callable[[], bool]:
    """In a token callback: a test of whether the stream is waiting for its reader."""
    for frame in _stack(_MOST_FRAMES_TO_THE_MODEL):
        if _is_in(frame, *_MODELS):
            name = frame.f_code.co_name
            if name in ("stream", "astream"):
                line = frame.f_lineno  # The `yield` comes below it, and the wait for a chunk above.
                return lambda: frame.f_lineno > line
            if name.endswith(("_with_cache", "_helper", "_produce")):
                return lambda: False  # LangChain reads this one to its end by itself.
    return lambda: True


def finished_results(error: BaseException) -> list[Any]:
    """The replies that sync `generate` already had when a later prompt failed."""
    frame = error.__traceback__ and error.__traceback__.tb_frame
    return frame.f_locals.get("results", []) if frame and _is_in(frame, *_MODELS) else []


def broken_events(error: BaseException) -> Iterator[tuple[Any, Any]]:
    """The run ids whose start or end this error cut short; for an end, with the response."""
    for frame, _ in traceback.walk_tb(error.__traceback__):
        if _is_in(frame, _CALLBACKS):
            name = frame.f_code.co_name
            if name in ("on_chat_model_start", "on_llm_start"):
                yield frame.f_locals.get("run_id_"), None
                for manager in frame.f_locals.get("managers", ())[:1]:
                    yield manager.run_id, None
            elif name == "on_llm_end":
                yield frame.f_locals["self"].run_id, frame.f_locals["response"]


def forget_description(model: Any) -> None:
    """A model keeps its description, and so its cache key, from before a field changed."""
    vars(model).pop("_serialized", None)


def _stack(most: int | None) -> Iterator[FrameType]:
    frame: FrameType | None = sys._getframe(2)
    for _ in range(most or sys.getrecursionlimit()):
        if frame is None:
            return
        yield frame
        frame = frame.f_back


def _is_in(frame: FrameType, *modules: str) -> bool:
    return frame.f_globals.get("__name__") in modules
