"""Options that add a part to the bill which the counts that reach us may leave out."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from .._values.usage import CallUsage, Reply
from .fields import text_at, values_at


@dataclass(frozen=True)
class Extra:
    """One way in which a request asks for such a part.

    Attributes:
        path: Where to look inside the option's value.
        value: A pattern for what is found there.
        shown_by: The field of `CallUsage` that is set if the part did reach us, if there is one.
        only_with: A field of `CallUsage` without which the part cannot have been billed.
        models: A pattern for the names of the models whose integration loses the part.
    """

    name: str
    option: str
    path: str
    value: str
    shown_by: str = ""
    only_with: str = ""
    models: str = ""

    def is_asked_by(self, option: str, given: Any) -> bool:
        if option != self.option:
            return False
        return any(re.search(self.value, str(value)) for value in values_at(given, self.path))

    def may_be_lost(self, model: str, usage: CallUsage | None) -> bool:
        if self.only_with and not getattr(usage, self.only_with, None):
            return False
        return bool(re.search(self.models, model)) and not getattr(usage, self.shown_by, None)


_VERTEX_TIER = r"(?i)x-vertex-ai-llm-shared-request-type\W+(flex|priority)"

EXTRAS = (
    Extra("compaction", "context_management", "edits.type", "^compact"),
    Extra("compaction", "compaction", "", "."),
    Extra("an advisor", "tools", "type", "^advisor"),
    Extra("a fallback model", "fallbacks", "", "."),
    Extra("the image tool", "tools", "type", "^image_generation"),
    Extra("fast mode", "speed", "", "^fast", shown_by="service_tiers"),
    Extra("a region", "inference_geo", "", "^(?!global)", shown_by="service_tiers"),
    Extra("images", "model", "", "gemini.*image|nano-banana", shown_by="image_output_tokens"),
    Extra("images", "response_modalities", "", "(?i)image", shown_by="image_output_tokens"),
    Extra("speech", "response_modalities", "", "(?i)audio", shown_by="audio_output_tokens"),
    Extra("audio input", "media", "", "audio|video", "audio_input_tokens", models="gemini"),
    Extra("a tier", "service_tier", "", "(?i)flex|priority", "service_tiers", models="gemini"),
    Extra("a tier", "additional_headers", "", _VERTEX_TIER, shown_by="service_tiers"),
    Extra("searches and citations", "model", "", "sonar-deep-research", shown_by="searches"),
    Extra(
        "12-hour caching",
        "prompt_cache_options",
        "ttl",
        "^12h",
        shown_by="cache_write_12h_tokens",
        only_with="cache_write_tokens",
    ),
)
BACKGROUND = "background"
# OpenAI's, Qwen's, OpenRouter's and xAI's.
WEB_SEARCH = ("web_search_options", "enable_search", "plugins", "search_parameters")
OPTIONS_WITH_EXTRAS = frozenset({BACKGROUND, *WEB_SEARCH, *(extra.option for extra in EXTRAS)})


def asks_for_a_job(options: Sequence[tuple[str, Any]]) -> bool:
    """Whether the provider goes on with the request after its client has left."""
    return any(option == BACKGROUND and given is True for option, given in options)


def lost_extra(options: Sequence[tuple[str, Any]], model: str, reply: Reply) -> str:
    """A doubt if the reply's counts may leave out what one of these options asks for; else ""."""
    if any(_asks_for_a_search(*option) for option in options) and _hides_its_searches(model, reply):
        return "its request asks for a web search, and its reply does not count searches."
    if not reply.is_summary:
        return ""
    for option, given in options:
        for extra in EXTRAS:
            if extra.is_asked_by(option, given) and extra.may_be_lost(model, reply.usage):
                return (
                    f"its request asks for {extra.name}, and the framework does not pass on what "
                    'that cost. The handler reads it from the HTTP reply unless watch="off".'
                )
    return ""


def _asks_for_a_search(option: str, given: Any) -> bool:
    if option == "plugins":
        return "web" in values_at(given, "id")
    return option in WEB_SEARCH and given not in (None, False) and text_at(given, "mode") != "off"


def _hides_its_searches(model: str, reply: Reply) -> bool:
    usage = reply.usage or CallUsage()
    # Perplexity's searches are in its fee for each request.
    return not (usage.searches or usage.stated_cost or "sonar" in model)
