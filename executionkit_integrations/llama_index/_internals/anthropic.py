"""Keeps the first event of an Anthropic stream, whose cache counts LlamaIndex drops."""

from collections.abc import AsyncIterator, Iterator
from typing import Any

from .. import _spans
from .._runs import Run
from .models import ANTHROPIC_STREAMS
from .patching import wrap_client


def watch(model: Any) -> None:
    sync_path, async_path = ANTHROPIC_STREAMS
    wrap_client(model, sync_path, _watched)
    wrap_client(model, async_path, _awatched)


def _watched(create: Any) -> Any:
    def watched(*args: Any, **kwargs: Any) -> Any:
        run = _streaming_run(kwargs)
        stream = create(*args, **kwargs)
        return _events(stream, run) if run else stream

    return watched


def _awatched(create: Any) -> Any:
    async def watched(*args: Any, **kwargs: Any) -> Any:
        run = _streaming_run(kwargs)
        stream = await create(*args, **kwargs)
        return _aevents(stream, run) if run else stream

    return watched


def _streaming_run(kwargs: dict[str, Any]) -> Run | None:
    span = _spans.current()
    return span.work if span and type(span.work) is Run and kwargs.get("stream") else None


def _events(stream: Any, run: Run) -> Iterator[Any]:
    for event in stream:
        _note(event, run)
        yield event


async def _aevents(stream: Any, run: Run) -> AsyncIterator[Any]:
    async for event in stream:
        _note(event, run)
        yield event


def _note(event: Any, run: Run) -> None:
    if run.opening is None and getattr(event, "type", None) == "message_start":
        run.opening = event.message
