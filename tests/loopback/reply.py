"""What a test tells the provider to answer."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass, field

from .schema import example

DEFAULT_TEXT = "The quick brown fox jumps over the lazy dog today."
USAGE_HABITS = ("once", "every_chunk", "never", "last_chunk", "x_groq")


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
            completions; Gemini always does), and "never" leaves usage out. On OpenAI chat,
            "last_chunk" and "x_groq" send it unasked, with the finish reason.
        stated_usage: A usage object to send in place of the bill's.
        page_actions: On Responses, the search tool's other actions, which are free.
        queries: On Gemini, the search queries to list, if not one for each billed search.
        fields: More fields for the reply's top level, or for each chunk on OpenAI chat and Gemini.
        headers: More HTTP headers.
        error: The body to send with `status`.
        drop: Close the connection half way.
        fails_after: Send an error inside HTTP 200 after so many chunks. At 0 it is not billed,
            and a reply that is not streamed is that error too.
        is_blocked: On Bedrock, a guardrail blocks the prompt, and no tokens are billed.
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
    image_input_tokens: int = 0
    searches: int = 0
    model: str | None = None
    tier: str | None = None
    finish_reason: str | None = None
    status: int | None = None
    delay: float = 0
    chunk_delay: float = 0
    usage: str = "once"
    drop: bool = False
    fails_after: int | None = None
    is_blocked: bool = False
    raw: tuple[bytes, str] | None = None
    stated_usage: dict | None = None
    page_actions: Sequence[str] = ()
    queries: Sequence[str] = ()
    fields: dict = field(default_factory=dict)
    headers: dict = field(default_factory=dict)
    error: dict | None = None

    def __post_init__(self):
        if self.usage not in USAGE_HABITS:
            raise ValueError(f"usage is one of {USAGE_HABITS}, not {self.usage!r}")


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
