"""One run of an agent that stops cleanly at the cap, in either framework."""

from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, Literal, TypeGuard, get_args

from .._tracker.direct_charge import SPARED
from .._values.errors import BudgetError, BudgetExceededError
from . import threads
from .block import Block, each_block

OnLimit = Literal["raise", "end", "interrupt", "answer"]
Message = str | Callable[[BudgetExceededError], str]

MARK = "budget_exceeded"  # The key of the budget's figures in a last message's metadata.
SIZE = "budget_answer"  # The key under which a run saves the size of its answer, for a pause.

_FINAL_PROMPT = (
    "The budget for this task is spent, so no more tools can be used. Give your final answer now, "
    "from what you have found so far, and say what is left unverified."
)
_RECENT_INPUTS = 8

AGENT: ContextVar["AgentRun | None"] = ContextVar("executionkit_agent", default=None)
_TOOL: ContextVar["ToolRun | None"] = ContextVar("executionkit_agents_tool", default=None)
for _variable in (AGENT, _TOOL, SPARED):
    threads.carry(_variable)


@dataclass(frozen=True)
class Ending:
    """What the user wants of an agent that reaches the cap."""

    on_limit: OnLimit = "raise"
    message: Message | None = None
    final_prompt: str | None = None

    def __post_init__(self) -> None:
        if self.on_limit not in get_args(OnLimit):
            choices = "'raise', 'end', 'interrupt' or 'answer'"
            raise ValueError(f"on_limit must be {choices}, not {self.on_limit!r}.")
        if not (self.message is None or isinstance(self.message, str) or callable(self.message)):
            kind = type(self.message).__name__
            raise TypeError(f"message must be a string or a function of the error, not {kind}.")
        if not (self.final_prompt is None or isinstance(self.final_prompt, str)):
            kind = type(self.final_prompt).__name__
            raise TypeError(f"final_prompt must be a string, not {kind}.")


def figures_of(error: BudgetExceededError) -> dict[str, Any]:
    """Plain JSON, as it goes into checkpoints and on to a server's clients."""
    return {
        "budget": error.budget,
        "spent": error.spent,
        "max_cost": error.max_cost,
        "resets_at": error.resets_at.isoformat() if error.resets_at else None,
    }


class AgentRun:
    """Beneath it no paid reply is lost: none is cut, or failed at its end.

    Args:
        blocks: Its framework's variable of `with` blocks.
    """

    def __init__(self, ending: Ending, blocks: ContextVar[Block | None]) -> None:
        self.on_limit = ending.on_limit
        self.prompt = ending.final_prompt or _FINAL_PROMPT
        self._message, self._blocks = ending.message, blocks
        self.outer = current_agent()
        self.is_open = True
        self.last_refusal: BudgetError | None = None  # Of a call beneath it.
        # The outermost run that has promised an answer. All calls beneath it are admitted as under
        # "before_limit", and wait only for each other.
        inherited = self.outer.answering if self.outer else None
        self.answering: AgentRun | None = inherited or (
            self if ending.on_limit == "answer" else None
        )
        # What its calls were billed for their input, which `history` then does not forget.
        self.recent_inputs: deque[object] = deque(maxlen=_RECENT_INPUTS)

    def ends_at(self, error: BaseException | None) -> TypeGuard[BudgetExceededError]:
        return self.on_limit in ("end", "answer") and isinstance(error, BudgetExceededError)

    def pauses_at(self, error: BaseException | None) -> TypeGuard[BudgetExceededError]:
        return self.on_limit == "interrupt" and isinstance(error, BudgetExceededError)

    def take_over_refusals(self) -> None:
        """The agent is making a refusal into its answer, end or pause, so no block raises it."""
        for block in each_block([self._blocks.get()]):
            block.refusals.forget()

    def stop_with(self, error: BudgetExceededError) -> str:
        """Take the refusal over. Returns the text with which to end or pause."""
        self.take_over_refusals()
        if self._message is None:
            return str(error)
        text = self._message(error) if callable(self._message) else self._message
        if not isinstance(text, str):
            kind = type(text).__name__
            raise TypeError(f"The message function must return a string, not {kind}.")
        return text

    def last_words(self, error: BudgetExceededError) -> str:
        """Those of a sub-agent are all that its parent gets, so they have its work too."""
        text, tool = self.stop_with(error), current_tool()
        return tool.with_work(text) if tool else text

    def close(self) -> None:
        self.is_open = False


class ToolRun:
    """One call of an agent's tool. A sub-agent inside it notes its work here."""

    def __init__(self) -> None:
        self.said = ""  # What a model inside it last said.
        self.found: list[str] = []  # The last tool results that a model inside it was given.

    def with_work(self, notice: str) -> str:
        """The text for a tool that was stopped, so that what it paid for is not lost."""
        return "\n\n".join(filter(None, [self.said, *self.found, notice]))


@contextmanager
def running_a_tool() -> Iterator[ToolRun]:
    """Here the first charge to reach a cap does not raise, so that a paid tool keeps its result."""
    tool = ToolRun()
    with threads.setting(_TOOL, tool), threads.setting(SPARED, [True]):
        yield tool


def current_tool() -> ToolRun | None:
    return _TOOL.get()


def current_agent() -> AgentRun | None:
    agent = AGENT.get()
    return agent if agent and agent.is_open else None
