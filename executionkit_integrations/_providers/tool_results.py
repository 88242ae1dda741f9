"""Which tools' results a chat request brings to the model for the first time."""

from collections.abc import Iterable
from itertools import takewhile
from typing import Any

from .fields import fields_of, text_at, values_at

_HISTORIES = ("messages", "input", "contents")
# Where a message names the tools that it calls: OpenAI, Ollama and Cohere; Bedrock; Gemini.
_CALLS = (
    *("tool_calls.function.name", "tool_calls.custom.name", "function_call.name"),
    *("content.tool_use.name", "parts.function_call.name"),
)
_RESULTS = ("content.tool_result", "parts.function_response")


def new_tool_results(body: object) -> tuple[str, ...]:
    """The names of the tools whose results follow the last assistant message, each once.

    The APIs want every call answered, so these are the tools that this message called. Where the
    provider keeps that message, the request does not name them.
    """
    fields = fields_of(body)
    lists = [fields[name] for name in _HISTORIES if isinstance(fields.get(name), list)]
    history = lists[0] if lists else []
    new = list(takewhile(lambda message: not _is_the_models(message), reversed(history)))
    if not any(map(_holds_a_result, new)):
        return _once(values_at(fields, "tool_results.call.name"))  # Cohere's first API.
    # On the Responses API, each call is an item of its own.
    last_reply = list(takewhile(_is_the_models, reversed(history[: -len(new)])))
    return _once(name for message in reversed(last_reply) for name in _tools_called_by(message))


def _is_the_models(message: Any) -> bool:
    kind = text_at(message, "type")
    is_item = kind.endswith("_call") or kind == "reasoning"
    return is_item or text_at(message, "role") in ("assistant", "model")


def _holds_a_result(message: Any) -> bool:
    return (
        text_at(message, "role") in ("tool", "function")
        or text_at(message, "type").endswith("_call_output")
        or "tool_result" in values_at(message, "content.type")
        or any(values_at(message, path) for path in _RESULTS)
    )


def _tools_called_by(message: Any) -> list[Any]:
    names = [name for path in _CALLS for name in values_at(message, path)]
    for block in [message, *values_at(message, "content")]:
        if text_at(block, "type") in ("function_call", "custom_tool_call", "tool_use"):
            names.append(text_at(block, "name"))
    return names


def _once(names: Iterable[Any]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(name for name in names if name and isinstance(name, str)))
