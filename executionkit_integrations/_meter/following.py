"""Follows a stream step by step, to its end, its failure, or the moment that it is dropped."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Generator, Iterator
from contextlib import suppress
from types import AsyncGeneratorType
from typing import Any

_END: Any = object()


class Follower:
    """Hears what becomes of one stream. An error that a method raises goes to the reader."""

    def resume(self) -> Any:
        """A step begins. What this returns is given to `pause`."""

    def pause(self, token: Any) -> None:
        """The step is over, and the reader has the stream again."""

    def saw(self, chunk: Any) -> None:
        pass

    def ended(self) -> None:
        pass

    async def aended(self) -> None:
        self.ended()

    def broke(self, error: BaseException) -> None:
        """It failed. If it was closed or dropped, the error is GeneratorExit."""

    async def abroke(self, error: BaseException) -> None:
        self.broke(error)


def follow(stream: Iterator[Any], follower: Follower) -> Generator[Any]:
    followed = _follow(stream, follower)
    next(followed)  # Only a generator that has started hears that it is dropped.
    return followed


def _follow(stream: Iterator[Any], follower: Follower) -> Generator[Any]:
    chunk = None
    try:
        while chunk is not _END:
            yield chunk
            token = follower.resume()
            try:
                chunk = next(stream, _END)
                if chunk is not _END:
                    follower.saw(chunk)
            finally:
                follower.pause(token)
    except BaseException as error:
        try:
            if isinstance(stream, Generator):
                stream.close()
        finally:
            follower.broke(error)
        raise
    follower.ended()


class AsyncFollowed(AsyncGenerator[Any]):
    """As `follow`, for an async stream, or for one that `open_stream` gives at the first step.

    It is no true async generator, because asyncio closes each of those that is dropped in a task
    of its own. One of ours would race with the stream inside it, and asyncio would log an error.
    """

    def __init__(
        self,
        stream: AsyncIterator[Any] | None,
        follower: Follower,
        open_stream: Callable[[], Awaitable[AsyncIterator[Any]]] | None = None,
    ) -> None:
        self._stream = stream
        self._open_stream = open_stream
        self._follower: Follower | None = follower  # Until the stream is over.

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return AsyncGeneratorType  # Streamlit and others ask `inspect.isasyncgen`.

    def __getattr__(self, name: str) -> Any:
        """They may then go on to ask for `ag_running` and the like."""
        if not name.startswith("ag_"):
            raise AttributeError(name)
        return getattr(self._stream, name, None)

    async def __anext__(self) -> Any:
        follower = self._follower
        if follower is None:
            raise StopAsyncIteration
        try:
            token = follower.resume()
            try:
                if self._open_stream:
                    self._stream, self._open_stream = await self._open_stream(), None
                chunk = await anext(self._stream, _END)  # type: ignore[arg-type]
                if chunk is not _END:
                    follower.saw(chunk)
                    return chunk
            finally:
                follower.pause(token)
        except GeneratorExit:
            self._drop()  # The collector is closing this step, which therefore cannot await.
            raise
        except BaseException as error:
            await self._break_off(error)
            raise
        self._follower = self._stream = None
        await follower.aended()
        raise StopAsyncIteration

    async def asend(self, value: None) -> Any:
        return await self.__anext__()

    async def athrow(self, kind: Any, value: Any = None, traceback: Any = None) -> Any:
        error = value or (kind() if isinstance(kind, type) else kind)
        await self._break_off(error)
        raise error

    async def _break_off(self, error: BaseException) -> None:
        follower, stream = self._follower, self._stream
        self._follower = self._stream = self._open_stream = None
        if follower:
            try:
                if isinstance(stream, AsyncGenerator):
                    await stream.aclose()
            except asyncio.CancelledError as cancelled:
                error = cancelled
                raise
            finally:
                await follower.abroke(error)

    def _drop(self) -> None:
        follower, self._follower = self._follower, None
        if follower:
            follower.broke(GeneratorExit())

    def __del__(self) -> None:
        with suppress(Exception):
            self._drop()
