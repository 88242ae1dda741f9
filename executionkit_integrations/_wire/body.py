"""Reads what a reply is billed for from its body, as the body passes to the SDK."""

import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from .._providers.apis import Kind
from .._providers.output import output_text
from .._providers.replies import ReplyReader, may_matter, read_reply
from .._values.usage import Reply
from .framing import END_OF_STREAM, Framing, ServerSentEvents, framing_for


@dataclass(frozen=True, slots=True)
class Asked:
    """What it takes to read the reply to a request."""

    model: str
    kind: Kind
    is_deployment: bool


class Body:
    """It keeps no text of a stream. Its methods raise if the body cannot be read.

    Attributes:
        reply: The figures so far.
        document: The parsed reply, once it has ended, unless it is a stream.
        has_ended: Whether the stream has said that it is over. SDKs read no further.
    """

    def __init__(self, asked: Asked, headers: Mapping[str, str], wants_text: bool) -> None:
        self.reply = Reply()
        self.document: Any = None
        self.has_ended = False
        self._asked = asked
        self._headers = headers
        self._wants_text = wants_text
        self._framing: Framing | None = None
        self._events: ReplyReader | None = None

    def feed(self, chunk: bytes) -> list[str]:
        """Returns the text of each event that the chunk completes, if text is wanted."""
        if not chunk or self._says_nothing(chunk):
            return []
        if self._framing is None:
            content_type = self._headers.get("content-type", "")
            self._framing = framing_for(content_type, chunk, self._asked.kind == "embedding")
        return self._read_events(self._framing.feed(chunk))

    def finish(self) -> list[str]:
        """As `feed`, at the body's end."""
        if self._framing is None:
            raise ValueError("The body is empty.")
        if self._framing.is_stream:
            texts = self._read_events(self._framing.finish())
            if self._events is None:
                raise ValueError("The stream had no event.")
            return texts
        (whole,) = self._framing.finish()
        self.document = json.loads(whole)
        self.reply = read_reply(self.document, **self._reading_options())
        return []

    def _says_nothing(self, chunk: bytes) -> bool:
        """Most chunks of a stream hold only text, and need not even be split into events."""
        return (
            isinstance(self._framing, ServerSentEvents)
            and self._events is not None
            and not self._wants_text
            and self._framing.is_whole_events(chunk)
            and END_OF_STREAM not in chunk
            and not may_matter(chunk)
        )

    def _read_events(self, events: Iterable[bytes]) -> list[str]:
        texts = []
        for raw in events:
            if self._events is None:
                self._events = ReplyReader(**self._reading_options())
            if raw == END_OF_STREAM:
                self.has_ended = True
            elif may_matter(raw):
                event = json.loads(raw)
                self._events.feed(event)
                self.reply = self._events.reply()
                if self._wants_text:
                    texts.append(output_text(event))
            elif self._wants_text:
                texts.append(output_text(json.loads(raw)))
        return texts

    def _reading_options(self) -> dict[str, Any]:
        asked = self._asked
        return {
            "headers": self._headers,
            "asked": asked.model,
            "kind": asked.kind,
            "is_deployment": asked.is_deployment,
        }
