"""Options that add a part to the bill which the counts that reach us may leave out."""

import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from .._values.usage import CallUsage, Reply
from .fields import text_at, values_at


class Extra(NamedTuple):
    """One way in which a request asks for a part that a framework's summary drops.

    Attributes:
        path: Where to look among the options.
        value: A pattern for what is found there.
        shown_by: The field of `CallUsage` that is set if the part did reach us, if there is one.
        models: A pattern for the names of the models whose integration loses the part.
        only_with: A field of `CallUsage` without which the part cannot have been billed.
    """

    name: str
    path: str
    value: str
    shown_by: str = ""
    models: str = ""
    only_with: str = ""


_VERTEX_TIER = r"(?i)x-vertex-ai-llm-shared-request-type\W+(flex|priority)"

_EXTRAS = (
    Extra("compaction", "context_management.edits.type", "^compact"),
    Extra("compaction", "compaction", "."),
    Extra("an advisor", "tools.type", "^advisor"),
    Extra("a fallback model", "fallbacks", "."),
    Extra("the image tool", "tools.type", "^image_generation"),
    Extra("fast mode", "speed", "^fast", shown_by="service_tiers"),
    Extra("a region", "inference_geo", "^(?!global)", shown_by="service_tiers"),
    Extra("images", "model", "gemini.*image|nano-banana", shown_by="image_output_tokens"),
    Extra("images", "response_modalities", "(?i)image", shown_by="image_output_tokens"),
    Extra("speech", "response_modalities", "(?i)audio", shown_by="audio_output_tokens"),
    Extra("audio input", "media", "audio|video", shown_by="audio_input_tokens", models="gemini"),
    Extra("a tier", "service_tier", "(?i)flex|priority", shown_by="service_tiers", models="gemini"),
    Extra("a tier", "additional_headers", _VERTEX_TIER, shown_by="service_tiers"),
    Extra("searches and citations", "model", "sonar-deep-research", shown_by="searches"),
    Extra(
        "12-hour caching",
        "prompt_cache_options.ttl",
        "^12h",
        shown_by="cache_write_12h_tokens",
        only_with="cache_write_tokens",
    ),
)
# OpenAI's, Qwen's and xAI's.
WEB_SEARCH = ("web_search_options", "enable_search", "search_parameters")
OPTIONS_WITH_EXTRAS = {
    *("background", "plugins", *WEB_SEARCH),
    *(extra.path.partition(".")[0] for extra in _EXTRAS),
}


def asks_for_a_job(options: Sequence[Mapping[str, Any]]) -> bool:
    """Whether the provider goes on with the request after its client has left."""
    return any(given is True for given in values_at(options, "background"))


def lost_extra(options: Sequence[Mapping[str, Any]], model: str, reply: Reply) -> str:
    """A doubt if the reply's counts may leave out what one of these options asks for; else ""."""
    usage = reply.usage or CallUsage()
    # Perplexity's searches are in its fee for each request.
    shows_searches = usage.searches or usage.stated_cost or "sonar" in model
    if not shows_searches and any(map(_asks_for_a_search, options)):
        return "its request asks for a web search, and its reply does not count searches."
    for extra in _EXTRAS if reply.is_summary else ():
        is_asked = any(re.search(extra.value, str(each)) for each in values_at(options, extra.path))
        may_be_billed = not extra.only_with or getattr(usage, extra.only_with)
        is_lost = re.search(extra.models, model) and not getattr(usage, extra.shown_by, None)
        if is_asked and may_be_billed and is_lost:
            return (
                f"its request asks for {extra.name}, and the framework does not pass on what "
                'that cost. The handler reads it from the HTTP reply unless watch="off".'
            )
    return ""


def _asks_for_a_search(options: Mapping[str, Any]) -> bool:
    settings = values_at(options, *WEB_SEARCH)
    is_on = any(each is not False and text_at(each, "mode") != "off" for each in settings)
    return is_on or "web" in values_at(options, "plugins.id")  # That is OpenRouter's way.
