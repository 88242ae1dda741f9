"""What a test tells the provider to answer."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass

from .schema import example

DEFAULT_TEXT = "The quick brown fox jumps over the lazy dog today."


@dataclass(frozen=True)
class ToolCall:
    """With no name, the request's first tool; with no arguments, some that fit its schema."""

    name: str | None = None
    arguments: dict | None = None


@dataclass(frozen=True)
class Reply:
    """One reply, for any API. What is left out follows from the request.

    Attributes:
        text: By default `DEFAULT_TEXT`, repeated or cut to fill `output_tokens`. Where the
            request asks for JSON or forces a tool, the default is that instead.
        input_tokens: Includes cache and audio. For embeddings, the tokens of the whole request.
        output_tokens: For each choice. Includes reasoning and audio.
        model: The name served, if not the one asked for.
        finish_reason: In the API's own words.
        status: An HTTP error to answer with. It is not billed.
        delay: Seconds before the first byte.
        chunk_delay: Seconds before each chunk.
        usage: "once" is the API's habit, "every_chunk" repeats running totals (OpenAI chat and
            completions; Gemini always does), and "never" leaves usage out.
        drop: Close the connection half way.
        raw: A body and its content type, to send as they are.
    """

    text: str | None = None
    tool_calls: Sequence[ToolCall] = ()
    input_tokens: int | None = None
    output_tokens: int | None = None
    cache_read_tokens: int = 0
    cache_write_5m_tokens: int = 0
    cache_write_1h_tokens: int = 0
    reasoning_tokens: int = 0
    audio_input_tokens: int = 0
    audio_output_tokens: int = 0
    searches: int = 0
    model: str | None = None
    tier: str | None = None
    finish_reason: str | None = None
    status: int | None = None
    delay: float = 0
    chunk_delay: float = 0
    usage: str = "once"
    drop: bool = False
    raw: tuple[bytes, str] | None = None

    def __post_init__(self):
        if self.usage not in ("once", "every_chunk", "never"):
            raise ValueError(f"usage is 'once', 'every_chunk' or 'never', not {self.usage!r}")


def runaway(**fields):
    """A model that calls the request's first tool for ever. Without tools it answers in text."""
    return lambda request: Reply(tool_calls=[ToolCall()] if request.tools else (), **fields)


def react_runaway(**fields):
    """The same for LlamaIndex's `ReActAgent`, whose tools and calls are plain text."""

    def reply(request):
        tool = re.search(r"> Tool Name: (\S+).*?Tool Args: ([^\n]+)", request.text, re.DOTALL)
        if tool is None:
            return Reply(**fields)
        arguments = json.dumps(example(json.loads(tool[2])))
        text = f"Thought: I need a tool.\nAction: {tool[1]}\nAction Input: {arguments}"
        return Reply(text, **fields)

    return reply
