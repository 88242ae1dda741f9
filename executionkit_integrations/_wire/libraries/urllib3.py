"""What botocore and requests have in common, as both are built on urllib3."""

import weakref
from collections.abc import Callable, Iterator
from functools import partial
from operator import attrgetter
from typing import Any
from urllib.parse import urlsplit

from ..._meter.following import follow
from ..compression import is_compressed
from ..exchange import Exchange, Library, exchange_for
from ..outgoing import Post, is_covered_here


def _content_of(response: Any) -> bytes | None:
    return None if response._content is False else response._content or b""


def _replace_content(response: Any, body: bytes) -> None:
    response._content = body


PREPARED = Library(attrgetter("status_code"), _content_of, attrgetter("content"), _replace_content)


def exchange_for_prepared(request: Any) -> Exchange | None:
    if request.method != "POST" or not is_covered_here():
        return None

    def replace_body(body: bytes) -> None:
        request.body = body
        request.headers.pop("Content-Encoding", None)
        request.headers["Content-Length"] = str(len(body))

    url, body = urlsplit(request.url), request.body or b""
    return exchange_for(
        Post(url.hostname or "", url.port, url.path, request.headers, body, replace_body)
    )


class WatchedBody:
    """Stands in for urllib3's response, or for the plain file that a mock puts in its place."""

    _body: Any
    _exchange: Exchange

    def __init__(self, body: Any, exchange: Exchange) -> None:
        vars(self).update(_body=body, _exchange=exchange)
        exchange.hang_up = body.close
        weakref.finalize(self, exchange.closed)

    def __getattr__(self, name: str) -> Any:
        # requests chooses how to read by which of these methods the body has.
        attribute = getattr(self._body, name)
        if name in ("stream", "read_chunked"):
            return partial(self._follow, attribute)
        if name in ("read1", "readline"):
            return partial(self._read_some, attribute)
        if name == "data":  # Asking for it has read the body.
            self._pass_on(lambda: attribute or b"", lambda chunk: True)
        return attribute

    def __setattr__(self, name: str, value: object) -> None:
        setattr(self._body, name, value)  # Such as `decode_content`.

    def __iter__(self) -> Iterator[bytes]:
        return self._follow(partial(iter, self._body))

    def __next__(self) -> bytes:
        line: bytes = next(iter(self.readline, b""))
        return line

    def __enter__(self) -> "WatchedBody":
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def readlines(self, hint: int | None = None) -> list[bytes]:
        if hint is None or hint <= 0:
            return list(self)
        read = self._pass_on(
            lambda: b"".join(self._body.readlines(hint)), lambda chunk: len(chunk) < hint
        )
        return read.splitlines(keepends=True)

    def read(self, amt: int | None = None, *args: Any, **kwargs: Any) -> bytes:
        read = partial(self._body.read, amt, *args, **kwargs)
        is_whole = amt is None or amt < 0
        return self._pass_on(read, lambda chunk: is_whole or (amt != 0 and not chunk), amt)

    def readinto(self, buffer: Any) -> int:
        chunk = self.read(len(buffer))
        buffer[: len(chunk)] = chunk
        return len(chunk)

    def close(self) -> None:
        self._body.close()
        self._exchange.closed()

    def _follow(self, stream: Callable[..., Any], *args: Any, **kwargs: Any) -> Iterator[bytes]:
        chunks = follow(stream(*args, **kwargs), self._exchange)
        yield from self._exchange.filter.over(chunks) if self._exchange.filter else chunks

    def _read_some(self, read: Callable[..., bytes], *args: Any, **kwargs: Any) -> bytes:
        return self._pass_on(partial(read, *args, **kwargs), lambda chunk: not chunk, *args[:1])

    def _pass_on(
        self, read: Callable[[], bytes], is_last: Callable[[bytes], bool], most: int | None = None
    ) -> bytes:
        usage_filter = self._exchange.filter
        if usage_filter is None:
            return self._read(read, is_last)
        while usage_filter.is_empty and self._exchange.is_open and most != 0:
            usage_filter.feed(self._read(read, is_last))
        if not self._exchange.is_open:
            usage_filter.finish()
        return usage_filter.take(most)

    def _read(self, read: Callable[[], bytes], is_last: Callable[[bytes], bool]) -> bytes:
        exchange = self._exchange
        exchange.resume()
        try:
            chunk = read()
            exchange.saw(chunk)
        except BaseException as error:
            exchange.broke(error)
            raise
        finally:
            exchange.pause(None)
        if is_last(chunk) or self._is_used_up():
            exchange.ended()
        return chunk

    def _is_used_up(self) -> bool:
        """urllib3 may still hold decompressed bytes when its connection has closed."""
        is_closed = hasattr(self._body, "isclosed") and self._body.isclosed()
        return is_closed and not is_compressed(self._body.headers.get("content-encoding"))
