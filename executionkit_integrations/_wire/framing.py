"""Splits a reply's body into its JSON documents as it passes, in bounded memory."""

import base64
import re
import struct
from collections.abc import Iterator
from typing import Any, Protocol

from .buffer import MOST_BYTES, STRING, Buffer, parse

END_OF_STREAM = b"[DONE]"

_STRING_OR_BRACE = re.compile(STRING + rb"|[{}]", re.DOTALL)
_AWS_PRELUDE = struct.Struct(">III")  # The message's size, its headers' size, and a checksum.
_AWS_SIZE_BYTES = _AWS_CHECKSUM_BYTES = 4
_AWS_EVENT_TYPE = b"\x0b:event-type\x07"  # The header's name, between its length and its type.


class Framing(Protocol):
    """Splits a stream. Its methods raise ValueError if it is too large or of another kind."""

    def is_whole_events(self, chunk: bytes) -> bool:
        """Whether the chunk could be left out: it neither goes on with an event nor opens one."""

    def feed(self, chunk: bytes) -> Iterator[bytes]:
        """The documents that this chunk completes."""

    def finish(self) -> Iterator[bytes]:
        """The documents that the end of the body completes."""


def framing_for(content_type: str, first_chunk: bytes, has_vectors: bool) -> Framing | None:
    """None if the body is no stream, but one `Document`."""
    kind = content_type.partition(";")[0].strip().lower()
    if kind == "text/event-stream":
        return ServerSentEvents()
    if kind.endswith(("ndjson", "jsonl", "stream+json")):
        return Lines()
    if kind == "application/vnd.amazon.eventstream":
        return AwsEvents()
    start = first_chunk.lstrip()[:1]
    if start not in (b"{", b"[", b""):
        raise ValueError("The body is not JSON.")
    return ArrayItems() if start == b"[" and not has_vectors else None


class Document:
    """A body that is one JSON document. Most come in one chunk, which needs no gathering."""

    def __init__(self, has_vectors: bool) -> None:
        self._has_vectors = has_vectors
        self._only_chunk: bytes | None = None
        self._gathered: Buffer | None = None
        self.parsed: Any = None  # Once it has ended. Its long strings and vectors may be cut.

    def add(self, chunk: bytes) -> None:
        if self._gathered is None and self._only_chunk is None:
            self._only_chunk = chunk
        else:
            self._gather().add(chunk)
            self._only_chunk = None

    def finish(self) -> Any:
        text = self._only_chunk
        if text is None or len(text) > MOST_BYTES or self._has_vectors:
            gathered = self._gather()
            if self._has_vectors:
                gathered.shorten()  # Vectors are slow to parse.
            text = gathered.take()
        self.parsed = parse(text)
        return self.parsed

    def in_full(self) -> Any:
        """The parsed document with nothing dropped from it, or None if that is gone."""
        if not (self._gathered and self._gathered.is_shortened):
            return self.parsed
        return parse(self._only_chunk) if self._only_chunk else None

    def _gather(self) -> Buffer:
        if self._gathered is None:
            self._gathered = Buffer()
            self._gathered.add(self._only_chunk or b"")
        return self._gathered


class Lines:
    def __init__(self) -> None:
        self._line = Buffer()

    def is_whole_events(self, chunk: bytes) -> bool:
        return self._line.is_empty and chunk.endswith(b"\n")

    def feed(self, chunk: bytes) -> Iterator[bytes]:
        *whole, rest = chunk.split(b"\n")
        if whole and not self._line.is_empty:
            whole[0] = self._line.take() + whole[0]
        self._line.add(rest)
        return self._documents(whole)

    def finish(self) -> Iterator[bytes]:
        return self.feed(b"\n\n")

    def _documents(self, lines: list[bytes]) -> Iterator[bytes]:
        return (line for line in lines if line.strip())


class ServerSentEvents(Lines):
    def __init__(self) -> None:
        super().__init__()
        self._data = Buffer()

    def is_whole_events(self, chunk: bytes) -> bool:
        is_between_events = self._line.is_empty and self._data.is_empty
        ends_an_event = chunk.endswith((b"\n\n", b"\r\n\r\n"))
        return is_between_events and ends_an_event and END_OF_STREAM not in chunk

    def _documents(self, lines: list[bytes]) -> Iterator[bytes]:
        for line in lines:
            if line.startswith(b"data:"):
                self._data.add(line.removeprefix(b"data:"))
            elif line in (b"", b"\r"):
                data = self._data.take().strip()
                if data:
                    yield data


class ArrayItems:
    """The objects of one JSON array, which is how Gemini streams without `alt=sse`."""

    def __init__(self) -> None:
        self._item = Buffer()  # The open item, up to its last brace.
        self._rest = Buffer()
        self._depth = 0

    def is_whole_events(self, chunk: bytes) -> bool:
        return False  # Only a scan would tell.

    def feed(self, chunk: bytes) -> Iterator[bytes]:
        self._rest.add(chunk)
        if b"}" not in chunk:
            return
        text, taken = self._rest.take(), 0
        for token in _STRING_OR_BRACE.finditer(text):
            if token["end"] is not None:
                continue  # A string may go on in the next chunk, so it is scanned again.
            self._item.add(text[taken : token.end()])
            taken = token.end()
            self._depth += 1 if token[0] == b"{" else -1
            if self._depth == 0:
                yield self._item.take().lstrip(b"[, \r\n\t")
        self._rest.add(text[taken:])

    def finish(self) -> Iterator[bytes]:
        if not self._item.is_empty or self._rest.take().strip(b"[ \r\n\t") != b"]":
            raise ValueError("The array is cut.")
        return iter(())


class AwsEvents:
    """Bedrock's binary messages, each as `{event type: payload}`, or as the model's own event."""

    def __init__(self) -> None:
        self._unread = bytearray()
        self._bytes_to_skip = 0

    def is_whole_events(self, chunk: bytes) -> bool:
        is_between_messages = not (self._unread or self._bytes_to_skip)
        return is_between_messages and int.from_bytes(chunk[:_AWS_SIZE_BYTES]) == len(chunk)

    def feed(self, chunk: bytes) -> Iterator[bytes]:
        self._unread += chunk[self._bytes_to_skip :]
        self._bytes_to_skip = max(0, self._bytes_to_skip - len(chunk))
        while len(self._unread) >= _AWS_PRELUDE.size:
            size, headers_size, _ = _AWS_PRELUDE.unpack_from(self._unread)
            payload_start = _AWS_PRELUDE.size + headers_size
            if size < payload_start + _AWS_CHECKSUM_BYTES:
                raise ValueError("This is not an event stream.")
            if len(self._unread) < size:
                if size > MOST_BYTES:  # It holds media. The counts come in a later message.
                    self._bytes_to_skip = size - len(self._unread)
                    self._unread.clear()
                return
            headers = bytes(self._unread[_AWS_PRELUDE.size : payload_start])
            payload = bytes(self._unread[payload_start : size - _AWS_CHECKSUM_BYTES])
            del self._unread[:size]
            event_type = _aws_event_type(headers)
            if event_type == b"chunk":
                yield base64.b64decode(parse(payload)["bytes"])
            elif event_type and payload:
                yield b'{"%s":%s}' % (event_type, payload)
            elif not event_type:
                yield b'{"error":true}'

    def finish(self) -> Iterator[bytes]:
        if self._unread or self._bytes_to_skip:
            raise ValueError("The last message is cut.")
        return iter(())


def _aws_event_type(headers: bytes) -> bytes:
    """Empty for a message that reports an error."""
    _, _, value = headers.partition(_AWS_EVENT_TYPE)
    length = int.from_bytes(value[:2])
    return value[2 : 2 + length]
