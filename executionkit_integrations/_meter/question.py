"""What an adapter tells the rule of on_limit="answer" about an agent's request, and its sizes."""

from abc import ABC, abstractmethod
from typing import Any, NamedTuple

from .._providers.estimate import Content
from .request import Request
from .scope import Scope

# What the assistant says before the instruction to answer. Mistral, Llama on Bedrock and many chat
# templates reject a user's message straight after a tool's result, or after another of the user's.
BEFORE_THE_PROMPT = "Let me consider what I have so far."

_ANSWER_TOKENS = 2_048  # Beyond any thinking budget.
# A step's reply is part of the answer's input, where it reserves a token for each of its bytes.
_BYTES_PER_TOKEN = 5
_NOTE = "\n[The rest was left out to fit the budget.]"


class Shortening(NamedTuple):
    """How much of each tool result the last request keeps. The history keeps them whole."""

    most_bytes: int
    includes_older: bool = False  # The model has read those, so their true size is known.

    def of(self, text: str) -> str:
        encoded = text.encode(errors="replace")
        if len(encoded) <= self.most_bytes + len(_NOTE):
            return text
        return encoded[: self.most_bytes].decode(errors="ignore") + _NOTE


class Question(ABC):
    """What an agent is about to ask its model. `send` returns an awaitable in an async agent."""

    scope: Scope
    prompt: str  # The instruction to answer now.

    @abstractmethod
    def request(self, shortening: Shortening | None) -> Request:
        """With a shortening, it is the last request: it has the prompt, and forbids tools."""

    @abstractmethod
    def send(self, shortening: Shortening | None) -> Any: ...

    def is_of_use(self, reply: Any) -> bool:
        """Whether the agent can do anything with a reply that was cut at its output limit."""
        return True


def answer_limit(request: Request, least: int = 0) -> int:
    """The output limit that an answer is kept back for."""
    wanted = max(_ANSWER_TOKENS + request.thinking_budget, least)
    if request.output_limit is None:
        return wanted
    return min(request.output_limit, wanted) if request.lowest_limit else request.output_limit


def answer_of(model: str, input_tokens: int, output_limit: int) -> Request:
    """Stands for a last request of this size."""
    content = Content()
    content.add_tokens(input_tokens, input_tokens)
    return Request(model, content, output_limit)


def bytes_of(output_tokens: int) -> int:
    return output_tokens * _BYTES_PER_TOKEN
