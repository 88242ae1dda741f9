"""Lets a chat engine's reader have all of a paid reply before the error at the cap.

An engine reads its model ahead into a queue. Once that has failed, its own reader raises at once
and leaves the rest of the queue unread.
"""

from collections.abc import AsyncIterator, Iterator
from contextlib import aclosing
from functools import cache, wraps

from llama_index.core.chat_engine.types import StreamingAgentChatResponse

from ..._values.errors import BudgetError
from . import patching
from .patching import Function


@cache
def finish_replies_before_errors() -> None:
    reader = vars(StreamingAgentChatResponse).get("response_gen")
    if isinstance(reader, property) and reader.fget:
        finishing = wraps(reader.fget)(_finishing(reader.fget))
        StreamingAgentChatResponse.response_gen = reader.getter(finishing)  # type: ignore[assignment,method-assign]
    patching.wrap(StreamingAgentChatResponse, "async_response_gen", _afinishing)


def _finishing(read: Function) -> Function:
    def response_gen(response: StreamingAgentChatResponse) -> Iterator[str]:
        try:
            yield from read(response)
        except BudgetError:
            yield from _unread(response, "queue")
            raise

    return response_gen


def _afinishing(read: Function) -> Function:
    async def async_response_gen(response: StreamingAgentChatResponse) -> AsyncIterator[str]:
        try:
            async with aclosing(read(response)) as texts:
                async for text in texts:
                    yield text
        except BudgetError:
            for text in _unread(response, "aqueue"):
                yield text
            raise

    return async_response_gen


def _unread(response: StreamingAgentChatResponse, queue_name: str) -> Iterator[str]:
    queue = getattr(response, queue_name, None)
    while queue is not None and not queue.empty():
        text = queue.get_nowait()
        if text:
            response.unformatted_response += text
            yield text
    response.response = response.unformatted_response.strip()
