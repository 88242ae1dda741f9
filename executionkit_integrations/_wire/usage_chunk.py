"""Takes the chunk with the usage out of a stream whose reader did not ask for it."""

from collections.abc import AsyncIterator, Iterable, Iterator

from .._providers.stream_usage import is_usage_only
from .compression import COMPRESSED_STARTS

_DATA = b"data:"


class UsageFilter:
    """Passes on whole lines of server-sent events. A blank line that is left over means nothing."""

    def __init__(self) -> None:
        self._open_line = bytearray()
        self._passed = bytearray()
        self._is_compressed: bool | None = None  # Then it is read raw, and must stay as it is.

    @property
    def is_empty(self) -> bool:
        return not self._passed

    def feed(self, chunk: bytes) -> None:
        if self._is_compressed is None and chunk:
            self._is_compressed = chunk.startswith(COMPRESSED_STARTS)
        whole, line_end, rest = chunk.rpartition(b"\n")
        if self._is_compressed:
            self._passed += chunk
        elif line_end:
            lines = (bytes(self._open_line) + whole + line_end).splitlines(keepends=True)
            self._passed += b"".join(line for line in lines if not _is_the_usage(line))
            self._open_line[:] = rest
        else:
            self._open_line += chunk

    def finish(self) -> None:
        if not _is_the_usage(bytes(self._open_line)):
            self._passed += self._open_line
        self._open_line.clear()

    def over(self, chunks: Iterable[bytes]) -> Iterator[bytes]:
        for chunk in chunks:
            self.feed(chunk)
            if self._passed:
                yield self.take()
        self.finish()
        if self._passed:
            yield self.take()

    async def aover(self, chunks: AsyncIterator[bytes]) -> AsyncIterator[bytes]:
        async for chunk in chunks:
            self.feed(chunk)
            if self._passed:
                yield self.take()
        self.finish()
        if self._passed:
            yield self.take()

    def take(self, most: int | None = None) -> bytes:
        size = len(self._passed) if most is None or most < 0 else most
        taken = bytes(self._passed[:size])
        del self._passed[:size]
        return taken


def _is_the_usage(line: bytes) -> bool:
    return line.startswith(_DATA) and is_usage_only(line[len(_DATA) :])


def without_usage(body: bytes) -> bytes:
    whole = UsageFilter()
    whole.feed(body)
    whole.finish()
    return whole.take()
