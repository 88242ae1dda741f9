"""Splits a reply's body into its JSON documents as it passes, in bounded memory."""

import base64
import json
import re
import struct
from collections.abc import Iterator
from typing import Protocol

MOST_BYTES = 2 * 1024 * 1024
END_OF_STREAM = b"[DONE]"

_TAIL_BYTES = 4096
_FIELD = re.compile(rb',(?=\s*"\w+"\s*:)')
_STRING_OR_BRACE = re.compile(rb'"[^"\\]*(?:\\.[^"\\]*)*(?:"|\\?\Z)|[{}]', re.DOTALL)
_AWS_PRELUDE = struct.Struct(">III")  # The message's size, its headers' size, and a checksum.
_AWS_CHECKSUM_BYTES = 4
_AWS_EVENT_TYPE = b"\x0b:event-type\x07"  # The header's name, between its length and its type.


class Framing(Protocol):
    """Both methods raise ValueError if the body is too large or not of this framing."""

    is_stream: bool

    def feed(self, chunk: bytes) -> Iterator[bytes]:
        """The documents that this chunk completes."""

    def finish(self) -> Iterator[bytes]:
        """The documents that the end of the body completes."""


def framing_for(content_type: str, first_chunk: bytes, has_vectors: bool) -> Framing:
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
    if has_vectors:
        return LastFields()
    return ArrayItems() if start == b"[" else Document()


class Document:
    is_stream = False

    def __init__(self) -> None:
        self._body = bytearray()

    def feed(self, chunk: bytes) -> Iterator[bytes]:
        _check_size(len(self._body) + len(chunk))
        self._body += chunk
        return iter(())

    def finish(self) -> Iterator[bytes]:
        yield bytes(self._body)


class LastFields:
    """The fields that follow the vectors of an embeddings reply, which are slow to parse."""

    is_stream = False

    def __init__(self) -> None:
        self._tail = b""
        self._size = 0

    def feed(self, chunk: bytes) -> Iterator[bytes]:
        self._size += len(chunk)
        self._tail = (self._tail + chunk[-_TAIL_BYTES:])[-_TAIL_BYTES:]
        return iter(())

    def finish(self) -> Iterator[bytes]:
        if self._size <= _TAIL_BYTES:
            yield self._tail
            return
        # What follows a comma is a whole object only if the comma is at the top level.
        candidates = (b"{" + self._tail[comma.end() :] for comma in _FIELD.finditer(self._tail))
        yield next(filter(_is_json, candidates), b"{}")


class Lines:
    is_stream = True

    def __init__(self) -> None:
        self._line = bytearray()

    def feed(self, chunk: bytes) -> Iterator[bytes]:
        *whole, rest = chunk.split(b"\n")
        if whole and self._line:
            whole[0] = bytes(self._line) + whole[0]
            self._line.clear()
        _check_size(len(self._line) + len(rest))
        self._line += rest
        return self._documents(whole)

    def finish(self) -> Iterator[bytes]:
        return self.feed(b"\n\n")

    def _documents(self, lines: list[bytes]) -> Iterator[bytes]:
        return (line for line in lines if line.strip())


class ServerSentEvents(Lines):
    def __init__(self) -> None:
        super().__init__()
        self._data = bytearray()

    def is_whole_events(self, chunk: bytes) -> bool:
        """Whether the chunk neither goes on with an event nor leaves one open."""
        return not (self._line or self._data) and chunk.endswith((b"\n\n", b"\r\n\r\n"))

    def _documents(self, lines: list[bytes]) -> Iterator[bytes]:
        for line in lines:
            if line.startswith(b"data:"):
                _check_size(len(self._data) + len(line))
                self._data += line.removeprefix(b"data:")
            elif line in (b"", b"\r"):
                data = bytes(self._data.strip())
                self._data.clear()
                if data:
                    yield data


class ArrayItems:
    """The objects of one JSON array, which is how Gemini streams without `alt=sse`."""

    is_stream = True

    def __init__(self) -> None:
        self._unread = bytearray()
        self._scanned = 0
        self._depth = 0

    def feed(self, chunk: bytes) -> Iterator[bytes]:
        self._unread += chunk
        if b"}" in chunk:
            yield from self._whole_items()
        _check_size(len(self._unread))

    def finish(self) -> Iterator[bytes]:
        if self._unread.strip(b"[ \r\n\t") != b"]":
            raise ValueError("The array is cut.")
        return iter(())

    def _whole_items(self) -> Iterator[bytes]:
        text, taken = bytes(self._unread), 0
        for token in _STRING_OR_BRACE.finditer(text, self._scanned):
            if token[0] == b"{":
                self._depth += 1
            elif token[0] == b"}":
                self._depth -= 1
                if self._depth == 0:
                    yield text[taken : token.end()].lstrip(b"[, \r\n\t")
                    taken = token.end()
            else:
                continue  # A string may go on in the next chunk, so it is scanned again.
            self._scanned = token.end()
        del self._unread[:taken]
        self._scanned -= taken


class AwsEvents:
    """Bedrock's binary messages, each as `{event type: payload}`, or as the model's own event."""

    is_stream = True

    def __init__(self) -> None:
        self._unread = bytearray()

    def feed(self, chunk: bytes) -> Iterator[bytes]:
        self._unread += chunk
        while len(self._unread) >= _AWS_PRELUDE.size:
            size, headers_size, _ = _AWS_PRELUDE.unpack_from(self._unread)
            _check_size(size)
            payload_start = _AWS_PRELUDE.size + headers_size
            if size < payload_start + _AWS_CHECKSUM_BYTES:
                raise ValueError("This is not an event stream.")
            if len(self._unread) < size:
                return
            headers = bytes(self._unread[_AWS_PRELUDE.size : payload_start])
            payload = bytes(self._unread[payload_start : size - _AWS_CHECKSUM_BYTES])
            del self._unread[:size]
            event_type = _aws_event_type(headers)
            if event_type == b"chunk":
                yield base64.b64decode(json.loads(payload)["bytes"])
            elif event_type and payload:
                yield b'{"%s":%s}' % (event_type, payload)

    def finish(self) -> Iterator[bytes]:
        if self._unread:
            raise ValueError("The last message is cut.")
        return iter(())


def _aws_event_type(headers: bytes) -> bytes:
    """Empty for a message that reports an error."""
    _, _, value = headers.partition(_AWS_EVENT_TYPE)
    length = int.from_bytes(value[:2])
    return value[2 : 2 + length]


def _check_size(size: int) -> None:
    if size > MOST_BYTES:
        raise ValueError("The document is too large.")


def _is_json(text: bytes) -> bool:
    try:
        json.loads(text)
    except ValueError:
        return False
    return True
