"""Keeps an engine's streamed response under the `with` blocks that it was made in.

An engine starts its model call only when the response is first read, which in a web service
is after the block has ended.
"""

from collections.abc import AsyncGenerator, Generator, Iterator
from contextlib import aclosing, closing, contextmanager
from typing import Any

from llama_index.core.base.response.schema import AsyncStreamingResponse, StreamingResponse
from llama_index.core.chat_engine.types import StreamingAgentChatResponse

from .._handler import Block
from ._scope import BLOCK, merged
from ._spans import RESUMED_STEP, Span

_STREAMS: dict[type, tuple[str, ...]] = {
    StreamingResponse: ("response_gen",),
    AsyncStreamingResponse: ("response_gen",),
    StreamingAgentChatResponse: ("chat_stream", "achat_stream"),
}
_END = object()


def bind(response: Any, span: Span) -> None:
    for name in _STREAMS.get(type(response), ()):
        stream = getattr(response, name)
        if isinstance(stream, Generator):
            setattr(response, name, _bound(stream, span.block, span.step))
        elif isinstance(stream, AsyncGenerator):
            setattr(response, name, _abound(stream, span.block, span.step))


def _bound(stream: Generator[Any], block: Block | None, step: str) -> Generator[Any]:
    with closing(stream):
        with _resumed(block, step):
            first = next(stream, _END)
        if first is not _END:
            yield first
            yield from stream


async def _abound(
    stream: AsyncGenerator[Any], block: Block | None, step: str
) -> AsyncGenerator[Any]:
    async with aclosing(stream):
        with _resumed(block, step):
            first = await anext(stream, _END)
        if first is not _END:
            yield first
            async for item in stream:
                yield item


@contextmanager
def _resumed(block: Block | None, step: str) -> Iterator[None]:
    """The call binds itself as it starts, which is before the first item."""
    block_before, step_before = BLOCK.get(), RESUMED_STEP.get()
    BLOCK.set(merged(block, block_before))
    RESUMED_STEP.set(step_before or step)
    try:
        yield
    finally:
        BLOCK.set(block_before)
        RESUMED_STEP.set(step_before)
