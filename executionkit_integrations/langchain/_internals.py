"""All that leans on how LangChain is written. A test in tests/langchain pins each.

Callbacks are told neither which model calls them nor whether they may await, but the stack shows.
"""

import inspect
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import suppress
from types import FrameType, MethodType
from typing import Any

from langchain_core.language_models import BaseChatModel
from langchain_core.outputs import Generation, LLMResult

# Older releases fire no event when `ainvoke` is cancelled.
REPORTS_CANCELS = hasattr(BaseChatModel, "_aend_cancelled_runs")

CALLBACKS = "langchain_core.callbacks.manager"
_MODELS = ("langchain_core.language_models.chat_models", "langchain_core.language_models.llms")
_STARTS = ("on_chat_model_start", "on_llm_start")
_EVENTS = (*_STARTS, "on_llm_new_token", "on_stream_event", "on_llm_end", "on_llm_error")
_SENDING = ("_generate", "_agenerate", "_stream", "_astream", "_call", "_acall")
_MOST_FRAMES_TO_THE_MODEL = 16


def sync_or_async(plain: Callable[..., Any], awaited: Callable[..., Any]) -> Any:
    """A callback that is a coroutine function for LangChain's async dispatcher alone.

    The sync dispatcher would swallow a coroutine's error, and the async one must not be blocked.
    """

    def choose(listener: object) -> Any:
        reader = sys._getframe(1)
        is_awaited = reader.f_code.co_flags & inspect.CO_COROUTINE and _is_in(reader, CALLBACKS)
        return MethodType(awaited if is_awaited else plain, listener)

    return property(choose)


def calling_model() -> tuple[Any, dict[str, Any]]:
    """In a start callback: the model, and the keywords that it was called with.

    A text model's `agenerate` starts its runs in other tasks, so there it cannot be seen.
    """
    for frame in _stack(_MOST_FRAMES_TO_THE_MODEL):
        if _is_in(frame, *_MODELS) and "kwargs" in (names := frame.f_locals):
            return names.get("self"), names["kwargs"]
    return None, {}


def calling_manager() -> Any:
    """In any callback: the callback manager that is calling it, if one is."""
    frame: FrameType | None = sys._getframe(2)
    for _ in range(_MOST_FRAMES_TO_THE_MODEL):
        if frame is None:
            break
        if frame.f_code.co_name in _EVENTS and frame.f_globals.get("__name__") == CALLBACKS:
            return frame.f_locals.get("self")
        frame = frame.f_back
    return None


def go_ahead_of_rivals(listener: Any) -> bool:
    """In a start callback: hear the run's later events before handlers that might hide them.

    The list is this run's own. Returns whether it has somebody else's handler that may raise.
    """
    handlers: list[Any] = getattr(calling_manager(), "handlers", [])
    if len(handlers) < 2:
        return False
    rivals = [
        place
        for place, each in enumerate(handlers)
        if each.raise_error and not hasattr(each, "_start_chat")
    ]
    # The sync dispatcher is going through the list, so only what it has passed may move.
    ours = next((place for place, each in enumerate(handlers) if each is listener), 0)
    if rivals and rivals[0] < ours:
        handlers.insert(rivals[0], handlers.pop(ours))
    return bool(rivals)


def enclosing_model() -> tuple[bool, Any]:
    """In a start callback: whether another model's code makes this call, and its run manager."""
    is_inside = False
    for frame in _stack(None):
        if frame.f_code.co_name in _SENDING:
            is_inside |= hasattr(type(frame.f_locals.get("self")), "_llm_type")
        if is_inside and hasattr(manager := frame.f_locals.get("run_manager"), "run_id"):
            return True, manager
        if is_inside and _is_in(frame, *_MODELS) and frame.f_code.co_name not in _SENDING:
            break
    return is_inside, None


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


def is_cache_replay() -> bool:
    """In a stream event's callback: whether the events only replay a reply from the cache."""
    frames = _stack(_MOST_FRAMES_TO_THE_MODEL)
    return any(frame.f_code.co_name.endswith("_for_cache_hit") for frame in frames)


def all_results() -> list[Any]:
    """In an end callback of sync `generate`: the results of all its prompts."""
    for frame in _stack(_MOST_FRAMES_TO_THE_MODEL):
        if _is_in(frame, *_MODELS):
            return list(frame.f_locals.get("flattened_outputs", ()))
    return []


def finished_results(error: BaseException) -> list[LLMResult]:
    """The replies that a `generate` already had when a later prompt failed."""
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    if not frames or not _is_in(frames[0], *_MODELS):
        return []
    with suppress(Exception):
        if frames[0].f_code.co_name == "generate":
            results = frames[0].f_locals["results"]
            return [
                LLMResult(generations=[r.generations], llm_output=r.llm_output) for r in results
            ]
        # A text model sends its prompts itself: one by one, or OpenAI's in batches.
        kept = frames[1].f_locals
        if usage := kept.get("token_usage"):
            texts = [[Generation(text=choice["text"])] for choice in kept["choices"]]
            texts = texts[:: getattr(kept["self"], "n", 1)]
            return LLMResult(generations=texts, llm_output={"token_usage": usage}).flatten()
        return LLMResult(generations=kept["generations"]).flatten()
    return []


def broken_runs(error: BaseException) -> Iterator[tuple[Any, Any, bool]]:
    """The runs that this error leaves without an event: id, manager, and whether it was sent."""
    for frame, _ in traceback.walk_tb(error.__traceback__):
        name = frame.f_code.co_name
        if name in _STARTS and _is_in(frame, CALLBACKS):
            yield frame.f_locals.get("run_id_"), frame.f_locals.get("self"), False
        elif name == "agenerate" and not REPORTS_CANCELS and _is_in(frame, _MODELS[0]):
            for manager in frame.f_locals.get("run_managers", ()):
                yield manager.run_id, manager, True
        elif name in ("stream", "astream") and _is_in(frame, _MODELS[0]):
            # A stream waits for its rate limiter outside the code that reports errors.
            names = frame.f_locals
            if (manager := names.get("run_manager")) and "input_messages" not in names:
                yield manager.run_id, manager, False


def broken_starts(error: BaseException) -> Iterator[dict[str, Any]]:
    """The keywords of the start events that this error came out of."""
    for frame, _ in traceback.walk_tb(error.__traceback__):
        if frame.f_code.co_name in _STARTS and _is_in(frame, CALLBACKS):
            yield frame.f_locals.get("kwargs", {})


def error_of_our_callback() -> BaseException | None:
    """While LangChain logs that a callback failed: its error, if the callback is ours."""
    _, error, trace = sys.exc_info()
    callback = trace and trace.tb_next
    is_ours = callback and callback.tb_frame.f_globals.get("__package__") == __package__
    return error if is_ours else None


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
