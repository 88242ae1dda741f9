"""Keeps the first event of an Anthropic stream, whose cache counts LlamaIndex drops."""

from collections.abc import AsyncIterator, Iterator
from typing import Any

from . import _spans
from ._calls import Pair
from ._internals import ANTHROPIC_STREAMS, wrap_client


def watch(model: Any) -> None:
    sync_path, async_path = ANTHROPIC_STREAMS
    wrap_client(model, sync_path, _watched)
    wrap_client(model, async_path, _awatched)


def _watched(create: Any) -> Any:
    def watched(*args: Any, **kwargs: Any) -> Any:
        pair = _streaming_pair(kwargs)
        stream = create(*args, **kwargs)
        return _events(stream, pair) if pair else stream

    return watched


def _awatched(create: Any) -> Any:
    async def watched(*args: Any, **kwargs: Any) -> Any:
        pair = _streaming_pair(kwargs)
        stream = await create(*args, **kwargs)
        return _aevents(stream, pair) if pair else stream

    return watched


def _streaming_pair(kwargs: dict[str, Any]) -> Pair | None:
    span = _spans.current()
    return span.work if span and type(span.work) is Pair and kwargs.get("stream") else None


def _events(stream: Any, pair: Pair) -> Iterator[Any]:
    for event in stream:
        _note(event, pair)
        yield event


async def _aevents(stream: Any, pair: Pair) -> AsyncIterator[Any]:
    async for event in stream:
        _note(event, pair)
        yield event


def _note(event: Any, pair: Pair) -> None:
    if pair.opening is None and getattr(event, "type", None) == "message_start":
        pair.opening = event.message
