"""The places where LlamaIndex keeps a refusal for later, or would swallow one."""

from collections.abc import AsyncIterator, Iterator
from contextlib import aclosing
from typing import Any

import wrapt

from .._meter.wrapped import Wrapped
from .._values.errors import BudgetError
from ._spans import named_step, note_delivered


async def await_workflow(call: Wrapped) -> Any:
    try:
        return await call.proceed()
    except BudgetError as error:
        note_delivered(error)
        raise


def read_chat(call: Wrapped) -> Iterator[str]:
    """A chat engine reads its model ahead into a queue, and leaves that unread once it fails.

    The reader must have all of a paid reply before the error at the cap.
    """
    [response] = call.args
    try:
        yield from call.proceed()
    except BudgetError as error:
        yield from _unread(response, response.queue)
        note_delivered(error)
        raise


async def aread_chat(call: Wrapped) -> AsyncIterator[str]:
    try:
        async with aclosing(call.proceed()) as texts:
            async for text in texts:
                yield text
    except BudgetError as error:
        for text in _unread(call.instance, call.instance.aqueue):
            yield text
        note_delivered(error)
        raise


def _unread(response: Any, queue: Any) -> Iterator[str]:
    while queue is not None and not queue.empty():
        if text := queue.get_nowait():
            response.unformatted_response += text
            yield text
    response.response = response.unformatted_response.strip()


async def extract(call: Wrapped) -> Any:
    """An extractor retries any error, and may then give empty metadata, which a pipeline caches."""
    try:
        with named_step(type(call.instance).__name__):
            return await call.method.__func__(_Escaping(call.instance), *call.args, **call.kwargs)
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
