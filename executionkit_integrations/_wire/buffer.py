"""Gathers one JSON document in bounded memory, however large its images, audio or vectors."""

import json
import re
from typing import Any

MOST_BYTES = 2 * 1024 * 1024

# The last string of a text may be open, and may end half way through an escape.
STRING = rb'"[^"\\]*+(?:\\.[^"\\]*+)*+(?P<end>"|\\?\Z)'

_LONG_BYTES = 256  # No name, id or tier is as long as this.
_KEPT_BYTES = 32
_STRING_OR_VECTOR = re.compile(STRING + rb"|\[[-+.,\deE\s]{%d,}," % _LONG_BYTES, re.DOTALL)


class Buffer:
    """Once it is full, it drops most of each long string and of each long list of numbers."""

    def __init__(self) -> None:
        self.is_empty = True
        self.is_shortened = False
        self._text = bytearray()

    def add(self, piece: bytes) -> None:
        """Raises ValueError if the document is too large even when shortened."""
        for start in range(0, len(piece), MOST_BYTES):
            self.is_empty = False
            self._text += piece[start : start + MOST_BYTES]
            if len(self._text) > MOST_BYTES:
                self.shorten()
                # Without room to spare, each later piece would be followed by another scan.
                if len(self._text) > MOST_BYTES // 2:
                    raise ValueError("The document is too large.")

    def shorten(self) -> None:
        self._text = bytearray(_STRING_OR_VECTOR.sub(_shortened, self._text))
        self.is_shortened = True

    def take(self) -> bytes:
        text = bytes(self._text)
        self._text.clear()
        self.is_empty = True
        return text


def parse(document: bytes) -> Any:
    """Shortening may have split a character."""
    return json.loads(document.decode(errors="replace"))


def _shortened(match: re.Match[bytes]) -> bytes:
    if match["end"] is None:
        return b"[0,"
    if match.end() - match.start() < _LONG_BYTES:
        return match[0]
    start = match.string[match.start() : match.start() + _KEPT_BYTES]
    return start.partition(b"\\")[0] + match["end"]
