"""botocore, and aiobotocore, whose requests are seen in aiohttp."""

import weakref
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any
from urllib.parse import urlsplit

from ..._values.errors import BudgetError
from ..attempt import Attempt
from ..outgoing import Post, attempt_for


def wrap_send(_: ModuleType, send: Callable[..., Any]) -> Callable[..., Any]:
    def watched_send(session: object, request: Any) -> Any:
        attempt = _attempt_for(request)
        if attempt is None:
            return send(session, request)
        attempt.start()
        with attempt.sending():
            response = send(session, request)
        body = None if request.stream_output else response.content
        attempt.answered(response.status_code, response.headers, body)
        if body is not None:
            attempt.finish()
        elif attempt.is_open:
            response.raw = _WatchedBody(response.raw, attempt)
        return response

    return watched_send


def wrap_async_send(_: ModuleType, send: Callable[..., Any]) -> Callable[..., Any]:
    """aiobotocore wraps an error that it does not know in one that it retries."""

    async def send_or_refuse(session: object, request: Any) -> Any:
        try:
            return await send(session, request)
        except Exception as error:
            if isinstance(error.__context__, BudgetError) and _wraps_its_context(error):
                raise error.__context__ from None
            raise

    return send_or_refuse


def _wraps_its_context(error: Exception) -> bool:
    return getattr(error, "kwargs", {}).get("error") is error.__context__


def _attempt_for(request: Any) -> Attempt | None:
    if request.method != "POST":
        return None
    url = urlsplit(request.url)
    return attempt_for(Post(url.hostname or "", url.path, request.headers, request.body or b""))


class _WatchedBody:
    """Stands in for urllib3's response. Event streams call `stream`, and other bodies `read`."""

    def __init__(self, body: Any, attempt: Attempt) -> None:
        self._body = body
        self._attempt = attempt
        weakref.finalize(self, attempt.closed)

    def stream(self, *args: Any, **kwargs: Any) -> Iterator[bytes]:
        yield from self._attempt.follow(self._body.stream(*args, **kwargs))

    def read(self, amt: int | None = None, **kwargs: Any) -> bytes:
        with self._attempt.reading():
            chunk: bytes = self._body.read(amt, **kwargs)
            self._attempt.feed(chunk)
        if amt is None or self._body.isclosed():
            self._attempt.finish()
        return chunk

    def readinto(self, buffer: Any) -> int:
        chunk = self.read(len(buffer))
        buffer[: len(chunk)] = chunk
        return len(chunk)

    def close(self) -> None:
        self._body.close()
        self._attempt.closed()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._body, name)
