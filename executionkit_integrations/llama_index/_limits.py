"""The two changes that we make to what is sent: a lower limit, and usage for a stream."""

from typing import Any

from ._internals.models import family_of, sent_options

OPENAI_LIMITS = ("max_completion_tokens", "max_tokens")


def set_limit(model: Any, kwargs: dict[str, Any], limit: int) -> None:
    """`kwargs` belongs to this one call, but what it holds may be the user's."""
    match family_of(model):
        case "OpenAI":
            # A plain `max_tokens` would lose to the model's own; `extra_body` beats both.
            extra = kwargs.get("extra_body") or {}
            options = {**sent_options(model, kwargs), **extra}
            if not any(options.get(name) for name in OPENAI_LIMITS):
                options = sent_options(model, kwargs | {"max_tokens": limit})
            lowered = {name: limit for name in OPENAI_LIMITS if options.get(name)}
            kwargs["extra_body"] = {**extra, **lowered}
        case "OpenAIResponses":
            kwargs["max_output_tokens"] = limit
        case "GoogleGenAI":
            config = kwargs.get("generation_config", {})
            kwargs["generation_config"] = {**config, "max_output_tokens": limit}
        case _:
            kwargs["max_tokens"] = limit


def ask_for_stream_usage(model: Any, kwargs: dict[str, Any]) -> None:
    if family_of(model) == "OpenAI":
        kwargs["stream_options"] = {"include_usage": True, **(kwargs.get("stream_options") or {})}
