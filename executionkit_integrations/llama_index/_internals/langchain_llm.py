"""`LangChainLLM` passes on no usage, but a LangChain handler may have counted its call."""

from collections.abc import Iterable

from ..._meter.call import Call
from ..._meter.handler import Handler
from .._scope import BLOCK

WHY = "LangChainLLM passes on no usage. Use a LangChainCostHandler on the same tracker as well."


def leave_to_langchain(model: object, call: Call) -> None:
    """As the call ends, skip the budgets in which the other framework's handlers have it."""
    blocks = (kind._BLOCK.get() for kind in Handler.__subclasses__() if kind._BLOCK is not BLOCK)
    counted = [meter for block in blocks if block for meter in block.meters]
    counted += [each._meter for each in _callbacks_of(model) if isinstance(each, Handler)]
    if counted:
        call.drop()
        if not call.leave_out([each for meter in counted for each in meter.budget_ids]):
            call.release()


def _callbacks_of(model: object) -> Iterable[object]:
    callbacks = getattr(getattr(model, "_llm", None), "callbacks", None)
    return getattr(callbacks, "handlers", callbacks) or ()
