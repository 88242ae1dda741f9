"""Walking the stack, and telling LangChain's frames from others."""

import sys
from collections.abc import Iterator
from types import FrameType

CALLBACKS = "langchain_core.callbacks.manager"
CHAT_MODELS = "langchain_core.language_models.chat_models"
MODELS = (CHAT_MODELS, "langchain_core.language_models.llms")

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


def is_in(frame: FrameType, *modules: str) -> bool:
    return frame.f_globals.get("__name__") in modules
