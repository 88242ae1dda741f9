"""A reply worked out for one request: its words, its tool calls and its counts."""

import json
import re
from dataclasses import dataclass, replace
from itertools import cycle, islice
from uuid import uuid4

from .bill import BilledCall
from .reply import DEFAULT_TEXT, Reply, ToolCall
from .schema import example


@dataclass(frozen=True)
class Call:
    id: str
    name: str
    arguments: dict

    @property
    def json(self):
        return json.dumps(self.arguments)

    @property
    def tokens(self):
        return 1 + len(self.json) // 4


@dataclass(frozen=True)
class Answer:
    id: str
    reply: Reply
    words: list[str]
    calls: list[Call]
    chunks: int  # One for each word and each tool call of each choice.
    is_cut: bool
    billed: BilledCall

    @property
    def text(self):
        return "".join(self.words)

    def finish_reason(self, *, stop, length, tool):
        if self.is_cut:
            return length
        return self.reply.finish_reason or (tool if self.calls else stop)

    def usage(self, key, shape):
        """`{key: shape(billed)}`, or nothing if this reply hides its usage."""
        if self.reply.usage == "never":
            return {}
        return {key: self.reply.stated_usage or shape(self.billed)}

    def billed_after(self, chunks):
        """The bill for a stream so far. Reasoning comes before the first chunk."""
        full = self.billed
        if chunks >= self.chunks:
            return full
        shown = (full.output_tokens - full.reasoning_tokens) * chunks // self.chunks
        return replace(
            full,
            output_tokens=full.reasoning_tokens + shown,
            audio_output_tokens=min(full.audio_output_tokens, shown),
        )


def work_out(request, reply):
    calls = _tool_calls(request, reply)
    words = re.findall(r"\s*\S+|\s+", _text(request, reply, calls))
    reasoning, output = reply.reasoning_tokens, reply.output_tokens
    if output is None:
        output = reasoning + len(words) + sum(call.tokens for call in calls)
        output += reply.audio_output_tokens
    if reasoning + reply.audio_output_tokens > output:
        raise ValueError("output_tokens must include the reasoning and audio tokens")

    is_cut = request.limit is not None and output > request.limit
    if is_cut:
        output = request.limit
        reasoning = min(reasoning, output)
        words = words[: output - reasoning]
        if reasoning + len(words) + sum(call.tokens for call in calls) > output:
            calls = []

    billed = BilledCall(
        api=request.api,
        model=reply.model or request.model,
        input_tokens=_input_tokens(request, reply),
        output_tokens=output * request.choices,
        cache_read_tokens=reply.cache_read_tokens,
        cache_write_5m_tokens=reply.cache_write_5m_tokens,
        cache_write_1h_tokens=reply.cache_write_1h_tokens,
        reasoning_tokens=reasoning * request.choices,
        audio_input_tokens=reply.audio_input_tokens,
        audio_output_tokens=min(reply.audio_output_tokens, output - reasoning) * request.choices,
        image_input_tokens=reply.image_input_tokens,
        searches=reply.searches,
        tier=reply.tier,
    )
    if request.api == "openai-embeddings":
        billed = BilledCall(
            api=billed.api, model=billed.model, embedding_tokens=billed.input_tokens
        )
    if request.api == "openai-images":
        billed = replace(billed, images=request.choices)
    if reply.is_blocked:
        billed = BilledCall(api=billed.api, model=billed.model)
    chunks = (len(words) + len(calls)) * request.choices
    return Answer(uuid4().hex, reply, words, calls, chunks, is_cut, billed)


def _input_tokens(request, reply):
    parts = reply.cache_read_tokens + reply.audio_input_tokens
    parts += reply.cache_write_5m_tokens + reply.cache_write_1h_tokens
    if reply.input_tokens is None:
        return parts + max(1, request.size // 4)
    if parts > reply.input_tokens:
        raise ValueError("input_tokens must include the cache and audio tokens")
    return reply.input_tokens


def _tool_calls(request, reply):
    if request.forbids_tools:
        return []
    wanted = reply.tool_calls
    if not wanted and request.forced_tool and reply.text is None:
        wanted = [ToolCall(None if request.forced_tool is True else request.forced_tool)]
    calls = []
    for call in wanted:
        name = call.name or request.tools[0][0]
        arguments = call.arguments
        if arguments is None:
            arguments = example(dict(request.tools)[name] or {"type": "object"})
        calls.append(Call(f"call_{uuid4().hex[:24]}", name, arguments))
    return calls


def _text(request, reply, calls):
    if reply.text is not None:
        return reply.text
    if calls:
        return ""
    if request.output_schema is not None:
        return json.dumps(example(request.output_schema))
    if reply.output_tokens is None:
        return DEFAULT_TEXT
    count = max(0, reply.output_tokens - reply.reasoning_tokens)
    return " ".join(islice(cycle(DEFAULT_TEXT.split()), count))
