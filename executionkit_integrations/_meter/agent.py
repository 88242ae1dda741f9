"""One run of an agent that stops cleanly at the cap, in either framework."""

from contextvars import ContextVar

from .._values.errors import BudgetError
from . import threads

AGENT: ContextVar["AgentRun | None"] = ContextVar("executionkit_agent", default=None)
threads.carry(AGENT)


class AgentRun:
    """Beneath it no paid reply is lost: none is cut, or failed at its end."""

    def __init__(self) -> None:
        self.is_open = True
        self.last_refusal: BudgetError | None = None  # Of a call beneath it.

    def close(self) -> None:
        self.is_open = False


def current_agent() -> AgentRun | None:
    agent = AGENT.get()
    return agent if agent and agent.is_open else None
