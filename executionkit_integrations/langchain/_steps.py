"""The step and tags under which a call is reported."""

from collections.abc import Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from uuid import UUID

_AUTOMATIC_TAGS = ("seq:step:", "graph:step:", "map:key:", "retry:attempt:", "langsmith:")


@dataclass(slots=True)
class _Tool:
    run_id: UUID
    name: str
    agent: object  # The agent that called it, whose name an unnamed sub-agent inherits.
    is_running: bool = True


# A tool's body runs in a copy of the context in which its start was told.
_TOOLS: ContextVar[tuple[_Tool, ...]] = ContextVar("executionkit_langchain_tools", default=())


def enter_tool(run_id: UUID, name: str, metadata: Mapping[str, object] | None) -> None:
    around = [tool for tool in _TOOLS.get() if tool.is_running and tool.run_id != run_id]
    _TOOLS.set((*around, _Tool(run_id, name, metadata and metadata.get("lc_agent_name"))))


def leave_tool(run_id: UUID) -> None:
    for tool in _TOOLS.get():
        if tool.run_id == run_id:
            tool.is_running = False


def step_of(metadata: Mapping[str, object], run_name: str | None) -> str:
    """The innermost named agent or tool; failing those, the graph's node or the run's name."""
    agent, node = metadata.get("lc_agent_name"), metadata.get("langgraph_node")
    for tool in reversed(_TOOLS.get()):
        if tool.is_running:
            return str(agent) if agent and agent != tool.agent else tool.name
    return str((agent if node == "model" else None) or node or run_name or "")


def own_tags(tags: Sequence[str]) -> list[str]:
    return [tag for tag in tags if not str(tag).startswith(_AUTOMATIC_TAGS)]
