"""The name under which a call is reported."""

from collections import OrderedDict
from collections.abc import Iterable, Mapping
from contextvars import ContextVar
from typing import Any

from .._meter import threads
from .._providers.fields import part

_BRANCH, _PLACE = "map:key:", "seq:step:"  # LangChain tags each part of a chain with one of these.
_MOST_OPEN_CHAINS = 10_000  # One that is opened by hand may never end.

# The running tool's name, and that of the agent that called it.
TOOL: ContextVar[tuple[str, object] | None] = ContextVar("executionkit_tool", default=None)
threads.carry(TOOL, to_a_thread=lambda: None)

_names: OrderedDict[object, str] = OrderedDict()  # Of each open step, or of the nearest around it.


def started(run_id: object, parent_id: object, name: object, tags: Iterable[str] | None) -> None:
    is_given = name and not str(name).startswith(("Runnable", "LangGraph"))
    _names[run_id] = str(name) if is_given else _tagged(tags, _BRANCH) or _names.get(parent_id, "")
    if len(_names) > _MOST_OPEN_CHAINS:
        _names.popitem(last=False)


def ended(run_id: object) -> None:
    _names.pop(run_id, None)


def is_open(run_id: object) -> bool:
    return run_id in _names


def step_of(config: Mapping[str, Any]) -> str:
    """The innermost named agent or tool, or the graph's node; or else its place in a chain."""
    agent, node = map(config["metadata"].get, ("lc_agent_name", "langgraph_node"))
    if tool := TOOL.get():
        name, caller = tool
        return str(agent) if agent and agent != caller else name
    if node:
        return str(agent if agent and node == "model" else node)
    callbacks = config.get("callbacks")
    tags, around = part(callbacks, "tags"), _names.get(part(callbacks, "parent_run_id"))
    place = _tagged(tags, _PLACE)
    return str(
        config.get("run_name")
        or _tagged(tags, _BRANCH)
        or around
        or (place and f"chain step {place}")
    )


def _tagged(tags: Iterable[str] | None, prefix: str) -> str:
    found = (tag for tag in map(str, tags or ()) if tag.startswith(prefix))
    return next(found, "").removeprefix(prefix)
