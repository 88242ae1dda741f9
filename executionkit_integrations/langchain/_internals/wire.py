"""Which run is sending an HTTP request. Only the stack tells the runs of one batch apart."""

from dataclasses import dataclass
from typing import Any

from .dispatch import MANAGERS
from .frames import self_of, stack

_DISPATCHERS = ("handle_event", "_ahandle_event_for_handler")


@dataclass(frozen=True, slots=True)
class Sender:
    """The innermost LangChain code on the stack.

    Attributes:
        manager: The run manager of the model, tool, retriever or chain, if there is one.
        is_callback: Whether the request comes from a callback of that run, not the run itself.
    """

    manager: Any
    is_callback: bool


def sender() -> Sender:
    is_callback = False
    for frame in stack(None):
        code = frame.f_code
        if code.co_name.startswith("on_"):
            is_callback |= self_of(frame, MANAGERS) is not None
        elif code.co_name in _DISPATCHERS:
            is_callback = True
        if "run_manager" in code.co_varnames or "run_manager" in code.co_cellvars:
            manager = frame.f_locals.get("run_manager")
            if hasattr(manager, "run_id"):
                return Sender(manager, is_callback)
    return Sender(None, is_callback)
