"""Options that add a part to the bill which a framework's summary of the usage leaves out."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from .._values.usage import Reply
from .fields import values_at


@dataclass(frozen=True)
class Extra:
    """One way in which a request asks for such a part.

    Attributes:
        path: Where to look inside the option's value.
        value: A pattern for what is found there.
        shown_by: The field of `CallUsage` that is set if the part did reach us, if there is one.
    """

    name: str
    option: str
    path: str
    value: str
    shown_by: str = ""

    def is_asked_by(self, option: str, given: Any) -> bool:
        if option != self.option:
            return False
        return any(re.search(self.value, str(value)) for value in values_at(given, self.path))


EXTRAS = (
    Extra("compaction", "context_management", "edits.type", "^compact"),
    Extra("an advisor", "tools", "type", "^advisor"),
    Extra("a fallback model", "fallbacks", "", "."),
    Extra("the image tool", "tools", "type", "^image_generation"),
    Extra("fast mode", "speed", "", "^fast", shown_by="service_tiers"),
    Extra("a region", "inference_geo", "", "^(?!global)", shown_by="service_tiers"),
    Extra("images", "model", "", "gemini.*image", shown_by="image_output_tokens"),
    Extra("images", "response_modalities", "", "(?i)image", shown_by="image_output_tokens"),
    Extra("speech", "response_modalities", "", "(?i)audio", shown_by="audio_output_tokens"),
)
OPTIONS_WITH_EXTRAS = frozenset(extra.option for extra in EXTRAS)


def lost_extra(options: Sequence[tuple[str, Any]], reply: Reply) -> str:
    """A doubt if the reply's counts may leave out what one of these options asks for; else ""."""
    if not reply.is_summary:
        return ""
    for option, given in options:
        for extra in EXTRAS:
            if extra.is_asked_by(option, given) and not getattr(reply.usage, extra.shown_by, None):
                return (
                    f"its request asks for {extra.name}, and the framework does not pass on what "
                    'that cost. The handler reads it from the HTTP reply unless watch="off".'
                )
    return ""
