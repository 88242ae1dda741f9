"""The output in a provider's reply or stream event, for estimates."""

import base64
import json
from collections.abc import Mapping
from typing import Any

from .fields import fields_of, snake_case, values_at

# Fields that lead to output, in any API.
_HOLDERS = {
    *("choices", "candidates", "generations", "output", "outputs", "results", "parts"),
    *("message", "delta", "content", "content_block_delta", "token", "summary"),
    *("tool_calls", "function", "function_call", "tool_use"),
    *("reasoning_content", "reasoning_text"),
}
# Fields whose value, if it is a text, is output.
_TEXTS = {
    *("text", "content", "delta", "response", "refusal", "tool_plan"),
    *("completion", "generation", "generated_text", "output_text"),
    *("thinking", "reasoning", "reasoning_content", "arguments", "partial_json", "input"),
}
# Fields that hold a tool's arguments as JSON.
_ARGUMENTS = {"args", "arguments", "input"}
_DEEPEST = 12
# The types of the events that can come before a model has begun, and of errors.
_BEFORE_OUTPUT = (
    *("message_start", "message-start", "ping", "keepalive", "error"),
    *("response.created", "response.queued", "response.in_progress", "response.failed"),
    "response.content_part.added",
)


def output_text(reply: Any) -> str:
    """What a whole reply holds, or one event adds, of text, reasoning and tools' arguments."""
    try:
        reply = unwrap(reply)
        fields = fields_of(reply)
        kind = str(fields.get("type"))
        # Of the Responses API's events, all but the deltas repeat what the deltas said.
        if kind.startswith("response.") and (not kind.endswith(".delta") or ".audio.delta" in kind):
            return ""
        return "" if is_dashscopes(fields) else "".join(_texts(reply, 0))
    except Exception:
        return ""  # An estimate must not break the call.


def shows_output(event: Mapping[str, Any]) -> bool:
    """Whether the model has begun, with text or anything else. The names are in snake case."""
    kind = event.get("type")
    if kind in ("content_block_start", "response.output_item.added"):
        opened = event.get("content_block") or event.get("item")
        return fields_of(opened).get("type") not in ("text", "message")
    if kind is not None:
        return kind not in _BEFORE_OUTPUT
    has_begun = any(map(event.get, ("candidates", "output", "content_block_start")))
    return has_begun or bool(output_text(event) or values_at(event, "choices.delta.audio"))


def is_dashscopes(event: Mapping[str, Any]) -> bool:
    """Each event of DashScope's has the counts so far, and may repeat all the text so far."""
    return isinstance(event.get("output"), dict) and "usage" in event and "request_id" in event


def unwrap(event: Any) -> Any:
    """Bedrock's InvokeModel streams the model's own events as base64 inside JSON."""
    if isinstance(event, dict) and isinstance(event.get("bytes"), str):
        return json.loads(base64.b64decode(event["bytes"]))
    return event


def _texts(source: Any, depth: int) -> list[str]:
    if depth > _DEEPEST:
        return []
    if isinstance(source, (list, tuple)):
        return [text for item in source for text in _texts(item, depth + 1)]
    texts = []
    for key, value in fields_of(source).items():
        if not value:
            continue
        name = snake_case(key)
        if isinstance(value, str):
            if name in _TEXTS:
                texts.append(value)
        elif name in _ARGUMENTS:
            texts.append(json.dumps(value, ensure_ascii=False, default=str))
        elif name in _HOLDERS:
            texts += _texts(value, depth + 1)
    return texts
