"""An agent's request, as the rule of on_limit="answer" needs it in either framework."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextvars import ContextVar
from typing import Any, NamedTuple

from .request import Request
from .scope import Scope

# What the assistant says before the instruction to answer. Mistral, Llama on Bedrock and many chat
# templates reject a user's message straight after a tool's result, or after another of the user's.
BEFORE_THE_PROMPT = "Let me consider what I have so far."
_NOTE = "\n[The rest was left out to fit the budget.]"

# The question whose last request is being sent. Each adapter's `forbid_tools` looks here.
ANSWERING: ContextVar["Question | None"] = ContextVar("executionkit_answering", default=None)


class Shortening(NamedTuple):
    """How much of each tool result the last request keeps. The history keeps them whole."""

    most_bytes: int
    includes_older: bool = False  # The model has read those, so their true size is known.


SHORTEST = Shortening(0, includes_older=True)


class Question(ABC):
    """What an agent is about to ask its model, in its framework's messages.

    Args:
        prompt: The instruction to answer now.
    """

    def __init__(self, scope: Scope, messages: Sequence[Any], prompt: str) -> None:
        self.scope = scope
        self.messages = messages
        self.prompt = prompt

    @abstractmethod
    def request_with(self, messages: Sequence[Any]) -> Request: ...

    @abstractmethod
    def send(self, messages: Sequence[Any]) -> Any:
        """The reply, or in an async agent an awaitable of it."""

    @abstractmethod
    def result_in(self, message: Any) -> str | None:
        """The text of a tool's result; None for any other message."""

    @abstractmethod
    def with_text(self, result: Any, text: str) -> Any:
        """A copy of a tool's result that has only this text."""

    @abstractmethod
    def closing_messages(self) -> list[Any]:
        """Those that tell the model to answer now."""

    @abstractmethod
    def is_of_use(self, reply: Any) -> bool:
        """Whether the agent can do anything with a reply that was cut at its output limit."""

    def last_messages(self, shortening: Shortening) -> list[Any]:
        """The messages of the last request."""
        messages = list(self.messages)
        for place, message in reversed(list(enumerate(messages))):
            text = self.result_in(message)
            if text is None:
                if not shortening.includes_older:
                    break
            elif (kept := _cut(text, shortening.most_bytes)) != text or not shortening.most_bytes:
                # A result that is cut loses its media too, and so does any if no bytes are kept.
                messages[place] = self.with_text(message, kept or "(left out)")
        return messages + self.closing_messages()


def _cut(text: str, most_bytes: int) -> str:
    encoded = text.encode(errors="replace")
    if len(encoded) <= most_bytes + len(_NOTE):
        return text
    return encoded[:most_bytes].decode(errors="ignore") + _NOTE
