"""What only the call stack, a generator or a traceback shows."""

import sys
import weakref
from collections.abc import Iterator
from traceback import walk_tb
from types import AsyncGeneratorType, FrameType, GeneratorType
from typing import Any, Generic, TypeVar

from llama_index.core.base.response.schema import AsyncStreamingResponse, StreamingResponse

T = TypeVar("T")
_PARSING_MODULES = ("llama_index.llms.", "openai.lib._parsing", "anthropic.lib._parse")
_STREAM_TYPES = (GeneratorType, AsyncGeneratorType)
_STREAMED_RESPONSES = (StreamingResponse, AsyncStreamingResponse)
# These can wait for another thread: the helper that runs async code, and a chat engine's reader.
ASYNC_HELPER = ("llama_index.core.async_utils", "asyncio_run")
CHAT_READER = ("llama_index.core.chat_engine.types", "response_gen")


def stream_in(result: Any) -> Any:
    """The generator that a method returned, as it is or inside an engine's response."""
    if type(result) in _STREAMED_RESPONSES:
        result = result.response_gen
    return result if type(result) in _STREAM_TYPES else None


def is_running(stream: Any) -> bool:
    return bool(getattr(stream, "gi_running", False) or getattr(stream, "ag_running", False))


class StreamNotes(Generic[T]):
    """A note for each generator, which the code that runs inside it can find.

    A generator has no context of its own, so only the call stack shows that code is inside one.
    """

    def __init__(self) -> None:
        # By the id of its frame. Keeping the frame itself would keep the generator's locals.
        self.by_frame: dict[int, tuple[weakref.ref[Any], T]] = {}

    def add(self, stream: Any, note: T) -> None:
        """The first note on a generator stays."""
        if (frame := _frame_of(stream)) is None or self._on(frame):
            return
        key = id(frame)

        def forget(reference: object) -> None:
            if self.by_frame.get(key, (None,))[0] is reference:
                self.by_frame.pop(key, None)

        self.by_frame[key] = (weakref.ref(stream, forget), note)

    def around_here(self) -> list[T]:
        """Innermost first."""
        notes = []
        frame: FrameType | None = sys._getframe() if self.by_frame else None
        while frame:
            if id(frame) in self.by_frame and (note := self._on(frame)):
                notes.append(note)
            frame = frame.f_back
        return notes

    def _on(self, frame: FrameType) -> T | None:
        found = self.by_frame.get(id(frame))
        # The id of a closed generator's frame is given out again.
        return found[1] if found and _frame_of(found[0]()) is frame else None


def _frame_of(stream: Any) -> FrameType | None:
    return getattr(stream, "gi_frame", None) or getattr(stream, "ag_frame", None)


def is_loop_held_up(thread: int) -> bool:
    """Whether this thread's event loop stands still while sync code waits for another thread."""
    frame, callee = sys._current_frames().get(thread), ""
    while frame:
        function = (frame.f_globals.get("__name__", ""), frame.f_code.co_name)
        # The helper either waits on a future, or else runs a loop on this very thread.
        if function == CHAT_READER or (function == ASYNC_HELPER and "concurrent" in callee):
            return True
        frame, callee = frame.f_back, function[0]
    return False


def replies_lost_to(error: BaseException) -> Iterator[Any]:
    """A reply that is cut short or will not parse is paid for, yet only the traceback has it."""
    for frame, _ in walk_tb(error.__traceback__):
        if frame.f_globals.get("__name__", "").startswith(_PARSING_MODULES):
            yield frame.f_locals.get("response")


def ended_a_run_unawaited(error: BaseException) -> bool:
    """Whether a workflow's error has stayed inside the workflow's own tasks."""
    frames = (frame for frame, _ in walk_tb(error.__traceback__))
    outermost = next(frames, None)
    if outermost is None or outermost.f_code.co_name == "__await__":
        return False
    return bool(outermost.f_globals.get("__name__", "").startswith("workflows."))
