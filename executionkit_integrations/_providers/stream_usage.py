"""Asking for a stream's usage, on the APIs that report it only on request."""

import json
import re
from collections.abc import Mapping
from http import HTTPStatus
from typing import Any

from .apis import COMPLETIONS, OPENAI_CHAT, Api
from .fields import fields_of, values_at

# These report it unasked, and Mistral rejects the option.
_HOSTS_THAT_ALWAYS_REPORT = ("mistral.ai", "openrouter.ai", "perplexity.ai", "groq.com")
_HAS_USAGE = re.compile(rb'"usage"\s*:\s*\{')
_NAMES_THE_OPTION = re.compile(rb"stream_?options|include_?usage", re.IGNORECASE)


def with_stream_usage(api: Api, host: str, body: Mapping[str, Any]) -> dict[str, Any] | None:
    """A copy of the body that asks for usage. None if there is no need, or the user chose."""
    if body.get("stream") is not True or api not in (OPENAI_CHAT, COMPLETIONS):
        return None
    options = fields_of(body.get("stream_options"))
    if options.get("include_usage") is not None or host.endswith(_HOSTS_THAT_ALWAYS_REPORT):
        return None
    if "data_sources" in body:
        return None  # Azure rejects the option beside this one, and takes it in other requests.
    return {**body, "stream_options": {**options, "include_usage": True}}


def is_usage_only(event: bytes) -> bool:
    """Whether an event's JSON is the one that the option adds to a stream."""
    if not _HAS_USAGE.search(event):
        return False
    try:
        fields = fields_of(json.loads(event))
    except (ValueError, RecursionError):
        return False
    # OpenAI sends it with no choices, and some gateways with one that is empty.
    for choice in map(fields_of, values_at(fields, "choices")):
        has_delta = any(fields_of(choice.get("delta")).values())
        if has_delta or choice.get("text") or choice.get("finish_reason"):
            return False
    return bool(fields.get("usage")) and not fields.get("error")


def rejects_stream_usage(status: int, body: bytes) -> bool:
    """Whether an error reply blames the option, so that the request may succeed without it."""
    is_invalid = status in (HTTPStatus.BAD_REQUEST, HTTPStatus.UNPROCESSABLE_ENTITY)
    return is_invalid and _NAMES_THE_OPTION.search(body) is not None
