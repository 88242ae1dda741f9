"""Options that add a part to the bill which a framework's summary of the usage leaves out."""

import re
from collections.abc import Iterable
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


def extras_in(option: str, given: Any) -> list[Extra]:
    """Those that one option of a request asks for."""
    return [
        extra
        for extra in EXTRAS
        if extra.option == option
        and any(re.search(extra.value, str(value)) for value in values_at(given, extra.path))
    ]


def lost_extra(extras: Iterable[Extra], reply: Reply) -> str:
    """A doubt if the reply's counts may leave out one of these; "" if not."""
    for extra in extras if reply.is_summary else ():
        if not getattr(reply.usage, extra.shown_by, None):
            return (
                f"its request asks for {extra.name}, and the framework does not pass on what that "
                'cost. The handler reads it from the HTTP reply unless watch="off".'
            )
    return ""
