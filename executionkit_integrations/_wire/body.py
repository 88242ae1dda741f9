"""Reads what a reply is billed for from its body, as the body passes to the SDK."""

from collections.abc import Iterable, Mapping
from typing import Any

from .._providers.estimate import Content
from .._providers.output import output_text
from .._providers.replies import ReplyReader
from .._values.usage import Reply
from .buffer import parse
from .compression import COMPRESSED_STARTS, Decompressor, is_compressed
from .framing import END_OF_STREAM, Document, Framing, framing_for


class Body:
    """It keeps at most one event of a stream. `feed` and `finish` raise if it cannot be read.

    Attributes:
        has_ended: Whether the stream is over, or has said so. SDKs then read no further.
    """

    def __init__(self, reader: ReplyReader, headers: Mapping[str, str], wants_text: bool) -> None:
        reader.note_headers(headers)
        self.has_ended = False
        self._reader = reader
        self._content_type = headers.get("content-type", "")
        self._is_compressed = is_compressed(headers.get("content-encoding"))
        self._wants_text = wants_text
        self._decompressor: Decompressor | None = None
        # The first chunk shows which of these two the body is.
        self._document: Document | None = None
        self._stream: Framing | None = None
        self._stream_to_skim: Framing | None = None  # That stream, once chunks may be left out.
        self._whole_reply: Reply | None = None  # The document's, once it has ended.
        self._has_events = False

    @property
    def is_stream(self) -> bool:
        return self._document is None

    @property
    def has_last_counts(self) -> bool:
        """Whether the rest of the body, if any, can say nothing new about the bill."""
        reply = self.reply()
        return self.has_ended or (reply.usage is not None and not reply.is_running)

    def reply(self) -> Reply:
        """The figures so far."""
        if not self._has_events:
            return self._whole_reply or Reply()
        reply = self._reader.reply()
        reply.is_running |= self._reader.has_early_counts and not self.has_ended
        return reply

    def says_nothing(self, chunk: bytes) -> bool:
        """Most chunks of a stream hold only text, and need not be fed."""
        stream = self._stream_to_skim
        return (
            stream is not None and stream.is_whole_events(chunk) and not self._reader.wants(chunk)
        )

    def feed(self, chunk: bytes) -> list[str]:
        """Returns the text of each event that the chunk completes, if text is wanted."""
        if chunk.startswith(COMPRESSED_STARTS) and self._is_first_of_a_raw_body():
            self._decompressor = Decompressor()
        if self._decompressor:
            return [text for piece in self._decompressor.feed(chunk) for text in self._read(piece)]
        return self._read(chunk) if chunk else []

    def finish(self) -> list[str]:
        """As `feed`, at the body's end."""
        if self._document:
            self._whole_reply = self._reader.read_whole(self._document.finish())
            return []
        texts = self._read_events(self._stream.finish()) if self._stream else []
        if not self._has_events:
            raise ValueError("The body is empty, or its stream had no event.")
        self.has_ended = True
        return texts

    def output(self) -> Content:
        """What to estimate from, should a whole reply have no usage."""
        if self._document and self._whole_reply and not self._whole_reply.usage:
            return Content([output_text(self._document.parsed)])
        return Content()

    def paid_reply(self) -> Any:
        """The reply's JSON, for a caller that gets an error in its place."""
        is_wanted = self._reader.kind != "embedding"
        return self._document.in_full() if self._document and is_wanted else None

    def _is_first_of_a_raw_body(self) -> bool:
        """A caller may read a compressed body as it was sent, or have the library decompress it."""
        return self._is_compressed and not (self._decompressor or self._stream or self._document)

    def _read(self, chunk: bytes) -> list[str]:
        if self._stream:
            return self._read_events(self._stream.feed(chunk))
        if self._document is None:
            has_vectors = self._reader.kind == "embedding"
            self._stream = framing_for(self._content_type, chunk, has_vectors)
            if self._stream:
                return self._read(chunk)
            self._document = Document(has_vectors)
        self._document.add(chunk)
        return []

    def _read_events(self, events: Iterable[bytes]) -> list[str]:
        texts = []
        for raw in events:
            self._has_events = True
            if raw == END_OF_STREAM:
                self.has_ended = True
                continue
            if self._reader.wants(raw):
                self._reader.feed(parse(raw))
            if self._wants_text:
                texts.append(output_text(parse(raw)))
        if self._has_events and not (self._wants_text or self._decompressor):
            self._stream_to_skim = self._stream
        return texts
