"""Walking the stack, and telling LangChain's frames from others."""

import sys
import traceback
from collections.abc import Iterator
from types import FrameType
from typing import Any

# More frames than lie between a model and our code in a callback. Looking further might find
# the model of another call.
NEARBY = 24


def stack(most: int | None = NEARBY) -> Iterator[FrameType]:
    """The frames of the callers, innermost first."""
    frame: FrameType | None = sys._getframe(1)
    for _ in range(most or sys.getrecursionlimit()):
        if frame is None:
            return
        yield frame
        frame = frame.f_back


def unwound_by(error: BaseException) -> list[FrameType]:
    """The frame that is handling an error, and then those that it came out of."""
    return [frame for frame, _ in traceback.walk_tb(error.__traceback__)]


def self_of(frame: FrameType, kind: type | tuple[type, ...]) -> Any:
    """The `self` of a frame of LangChain's or LangGraph's, if it is of this kind.

    Reading a frame's variables keeps their values alive, so the user's frames are left alone.
    """
    if not str(frame.f_globals.get("__name__")).startswith(("langchain", "langgraph")):
        return None
    owner = frame.f_locals.get("self")
    return owner if issubclass(type(owner), kind) else None
