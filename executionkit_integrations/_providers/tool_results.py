"""Which tools' results a chat request brings to the model for the first time."""

from typing import Any

from .fields import fields_of, part, text_at, values_at

# Where a message names the tools that it calls: OpenAI, Ollama and Cohere; Bedrock; Gemini.
_CALLS = (
    *("tool_calls.function.name", "tool_calls.custom.name", "function_call.name"),
    *("content.tool_use.name", "parts.function_call.name"),
)
# Anthropic's blocks and the Responses API's items say by their type that they are calls.
_TYPES_OF_CALLS = ("function_call", "custom_tool_call", "tool_use")


def new_tool_results(body: object) -> tuple[str, ...]:
    """The names of the tools that the model's last reply called, each once.

    The APIs want every call answered, so their results follow that reply. Where the provider keeps
    the reply, the request does not name them.
    """
    fields = fields_of(body)
    history = fields.get("messages") or fields.get("input") or fields.get("contents")
    names = values_at(fields, "tool_results.call.name")  # Cohere's first API.
    for message in _last_reply(history) if isinstance(history, list) else ():
        names += values_at(message, *_CALLS)
        blocks = [message, *values_at(message, "content")]
        names += [part(each, "name") for each in blocks if part(each, "type") in _TYPES_OF_CALLS]
    return tuple(dict.fromkeys(name for name in names if name and isinstance(name, str)))


def _last_reply(history: list[Any]) -> list[Any]:
    """On the Responses API a reply is several items, as each call is one."""
    reply: list[Any] = []
    for message in reversed(history[:-1]):  # A reply that ends the history has no results yet.
        is_item = text_at(message, "type").endswith(("_call", "reasoning"))
        if is_item or part(message, "role") in ("assistant", "model"):
            reply.insert(0, message)
        elif reply:
            break
    return reply
