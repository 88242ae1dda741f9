"""The places where LlamaIndex keeps a refusal for later, or would swallow one."""

from collections.abc import AsyncIterator, Iterator
from contextlib import aclosing
from typing import Any

import wrapt

from .._values.errors import BudgetError
from ._spans import named_step, note_delivered


async def await_workflow(method: Any, handler: Any, args: Any, kwargs: Any) -> Any:
    try:
        return await method(*args, **kwargs)
    except BudgetError as error:
        note_delivered(error)
        raise


def read_chat(read: Any, _: object, args: Any, kwargs: Any) -> Iterator[str]:
    """A chat engine reads its model ahead into a queue, and leaves that unread once it fails.

    The reader must have all of a paid reply before the error at the cap.
    """
    [response] = args
    try:
        yield from read(response)
    except BudgetError as error:
        yield from _unread(response, response.queue)
        note_delivered(error)
        raise


async def aread_chat(read: Any, response: Any, args: Any, kwargs: Any) -> AsyncIterator[str]:
    try:
        async with aclosing(read()) as texts:
            async for text in texts:
                yield text
    except BudgetError as error:
        for text in _unread(response, response.aqueue):
            yield text
        note_delivered(error)
        raise


def _unread(response: Any, queue: Any) -> Iterator[str]:
    while queue is not None and not queue.empty():
        if text := queue.get_nowait():
            response.unformatted_response += text
            yield text
    response.response = response.unformatted_response.strip()


async def extract(method: Any, extractor: Any, args: Any, kwargs: Any) -> Any:
    """An extractor retries any error, and may then give empty metadata, which a pipeline caches."""
    try:
        with named_step(type(extractor).__name__):
            return await method.__func__(_Escaping(extractor), *args, **kwargs)
    except _Escape as escape:
        [refusal] = escape.args
    raise refusal


class _Escape(BaseException):
    """Carries a refusal past an `except Exception`."""


class _Escaping(wrapt.ObjectProxy):  # type: ignore[type-arg]
    async def aextract(self, nodes: Any) -> Any:
        try:
            return await self.__wrapped__.aextract(nodes)
        except BudgetError as error:
            raise _Escape(error) from None
