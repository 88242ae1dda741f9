"""What the frames of a running LangGraph graph show, and its events do not."""

import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

from langchain_core.runnables import Runnable, RunnableConfig
from langchain_core.runnables import config as configs

from ..._providers.fields import part
from .dispatch import manager_in
from .frames import self_of, stack, unwound_by

_T = TypeVar("_T")


def middleware_of_calling_graph(kind: type[_T]) -> _T | None:
    """In a chain's start callback: its middleware of this kind, if it is an agent with one."""
    caller = next((frame.f_back for frame in stack() if manager_in(frame)), None)
    if caller is None or caller.f_code.co_name not in ("stream", "astream"):
        return None
    nodes = part(self_of(caller, Runnable), "nodes")
    for node in nodes.values() if isinstance(nodes, dict) else ():
        # Each hook of a middleware, such as `after_model`, is the function of a node.
        owner = part(part(part(node, "bound"), "func"), "__self__")
        if isinstance(owner, kind):
            return owner
    return None


def summarization_swallows_errors() -> bool:
    """Older releases of langchain put a failed summary's error in place of the history."""
    module = sys.modules.get("langchain.agents.middleware.summarization")
    method = part(part(module, "SummarizationMiddleware"), "_create_summary")
    constants = part(part(method, "__code__"), "co_consts") or ()
    return any(str(each).startswith("Error generating summary") for each in constants)


@dataclass(frozen=True)
class Node:
    """A graph's node that an error is leaving."""

    name: str
    input: Any
    config: RunnableConfig

    @property
    def tool_calls(self) -> list[Any]:
        """Those that the node of an agent's tools was sent, in either of its forms of input."""
        calls = self.input if isinstance(self.input, list) else [part(self.input, "tool_call")]
        return [call for call in calls if part(call, "type") == "tool_call"]

    def run(self, function: Callable[[], object]) -> None:
        """Call a function as if from the node's own code, as `interrupt` needs."""
        with configs.set_config_context(self.config) as context:
            context.run(function)


def failed_node(error: BaseException) -> Node | None:
    """In the error callback of a node's run: that node, if it can be seen."""
    frames = unwound_by(error)
    names = frames[0].f_locals if frames else {}
    name = part(part(names.get("config"), "metadata"), "langgraph_node")
    if not name or "input" not in names or not hasattr(configs, "set_config_context"):
        return None
    return Node(name, names["input"], names["config"])
