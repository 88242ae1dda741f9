"""What the frames of a running model show, and its events do not."""

import traceback
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

from langchain_core.language_models import BaseChatModel
from langchain_core.outputs import Generation, LLMResult

from .dispatch import STARTS
from .frames import CALLBACKS, CHAT_MODELS, MODELS, is_in, stack

# Older releases fire no event when `ainvoke` is cancelled.
REPORTS_CANCELS = hasattr(BaseChatModel, "_aend_cancelled_runs")

_SENDING = ("_generate", "_agenerate", "_stream", "_astream", "_call", "_acall")


def calling_model() -> tuple[Any, dict[str, Any]]:
    """In a start callback: the model, and the keywords that it was called with.

    A text model's `agenerate` starts its runs in other tasks, so there it cannot be seen.
    """
    for frame in stack():
        if is_in(frame, *MODELS) and "kwargs" in (names := frame.f_locals):
            return names.get("self"), names["kwargs"]
    return None, {}


def enclosing_model() -> tuple[bool, Any]:
    """In a start callback: whether another model's code makes this call, and its run manager."""
    is_inside = False
    for frame in stack(most=None):
        if frame.f_code.co_name in _SENDING:
            is_inside |= hasattr(type(frame.f_locals.get("self")), "_llm_type")
        if is_inside and hasattr(manager := frame.f_locals.get("run_manager"), "run_id"):
            return True, manager
        if is_inside and is_in(frame, *MODELS) and frame.f_code.co_name not in _SENDING:
            break
    return is_inside, None


def reader_watch() -> Callable[[], bool]:
    """In a token callback: a test of whether the stream is waiting for its reader."""
    for frame in stack():
        if is_in(frame, *MODELS):
            name = frame.f_code.co_name
            if name in ("stream", "astream"):
                line = frame.f_lineno  # The `yield` comes below it, and the wait for a chunk above.
                return lambda: frame.f_lineno > line
            if name.endswith(("_with_cache", "_helper", "_produce")):
                return lambda: False  # LangChain reads this one to its end by itself.
    return lambda: True


def is_cache_replay() -> bool:
    """In a stream event's callback: whether the events only replay a reply from the cache."""
    frames = stack()
    return any(frame.f_code.co_name.endswith("_for_cache_hit") for frame in frames)


def all_results() -> list[Any]:
    """In an end callback of sync `generate`: the results of all its prompts."""
    for frame in stack():
        if is_in(frame, *MODELS):
            return list(frame.f_locals.get("flattened_outputs", ()))
    return []


def finished_results(error: BaseException) -> list[LLMResult]:
    """The replies that a `generate` already had when a later prompt failed."""
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    if not frames or not is_in(frames[0], *MODELS):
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
        if name in STARTS and is_in(frame, CALLBACKS):
            yield frame.f_locals.get("run_id_"), frame.f_locals.get("self"), False
        elif name == "agenerate" and not REPORTS_CANCELS and is_in(frame, CHAT_MODELS):
            for manager in frame.f_locals.get("run_managers", ()):
                yield manager.run_id, manager, True
        elif name in ("stream", "astream") and is_in(frame, CHAT_MODELS):
            # A stream waits for its rate limiter outside the code that reports errors.
            names = frame.f_locals
            if (manager := names.get("run_manager")) and "input_messages" not in names:
                yield manager.run_id, manager, False


def broken_starts(error: BaseException) -> Iterator[dict[str, Any]]:
    """The keywords of the start events that this error came out of."""
    for frame, _ in traceback.walk_tb(error.__traceback__):
        if frame.f_code.co_name in STARTS and is_in(frame, CALLBACKS):
            yield frame.f_locals.get("kwargs", {})


def set_fields(model: Any, changes: dict[str, Any]) -> None:
    """Change our own copy of a model, also once its run has started."""
    vars(model).update(changes)
    model.model_fields_set.update(changes)
    # A model keeps its description, and so its cache key, from before a field changed.
    vars(model).pop("_serialized", None)
