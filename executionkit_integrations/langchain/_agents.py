"""The running agents that have `BudgetMiddleware`, as the handler's callbacks show them.

Other middleware, such as summarization, calls models outside of ours, even in nodes of its own.
When a refusal is about to leave any node of such an agent, our middleware says what it does.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from langchain_core.runnables import ensure_config

from .._providers.fields import part
from .._values.errors import BudgetError
from ._internals import graphs


@dataclass(frozen=True)
class NodeStop:
    """What to raise in place of a refusal, so that LangGraph ends or pauses the node."""

    signal: Exception
    output: Any = None  # The node's, if it ends as usual.


class Escape(BaseException):
    """Carries a refusal past an `except Exception`, as far as the edge of the agent's node."""

    def __init__(self, refusal: BudgetError) -> None:
        super().__init__(str(refusal))
        self.refusal = refusal


class Stopper(ABC):
    """The part of `BudgetMiddleware` that the handler calls. It needs no LangGraph to import."""

    @abstractmethod
    def _stop_node(self, error: BudgetError, agent: "Agent") -> NodeStop | None:
        """None lets the error go on."""


@dataclass
class Agent:
    """One run of an agent."""

    run_id: object
    middleware: Stopper
    refusal: BudgetError | None = None  # Of a node before the model, which must then not be called.


_by_run: dict[object, Agent] = {}  # For the agent's own run, and for each open chain inside it.


def agent_around(parent_id: object = None) -> Agent | None:
    """The agent that is running this code, or the run with this parent."""
    if not _by_run:
        return None
    return _by_run.get(parent_id) or _by_run.get(step_run_id())


def step_run_id() -> Any:
    """The id of the chain or tool in whose context this code runs, if any."""
    return part(ensure_config().get("callbacks"), "parent_run_id")


def past_summarization(error: BaseException, event: Mapping[str, Any]) -> BaseException:
    """The form in which a start event's error must be raised, to leave the history intact."""
    is_summary = part(event.get("metadata"), "lc_source") == "summarization"
    if not (is_summary and isinstance(error, BudgetError)):
        return error
    would_be_swallowed = graphs.summarization_swallows_errors()
    return (
        Escape(error) if would_be_swallowed and agent_around(event.get("parent_run_id")) else error
    )


def chain_started(run_id: object, parent_id: object) -> None:
    middleware = graphs.middleware_of_calling_graph(Stopper)  # type: ignore[type-abstract]
    agent = Agent(run_id, middleware) if middleware else agent_around(parent_id)
    if agent:
        _by_run[run_id] = agent


def chain_ended(run_id: object) -> None:
    _by_run.pop(run_id, None)


def chain_failed(run_id: object, parent_id: object, error: BaseException) -> NodeStop | None:
    agent = _by_run.pop(run_id, None)
    if agent is None or parent_id != agent.run_id:
        return None
    refusal = (
        error.refusal.with_traceback(error.__traceback__) if isinstance(error, Escape) else error
    )
    if not isinstance(refusal, BudgetError):
        return None
    if stop := agent.middleware._stop_node(refusal, agent):
        stop.signal.__cause__ = refusal
        return stop
    return None if refusal is error else NodeStop(refusal)
