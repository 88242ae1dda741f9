"""`structured_predict` calls that fire no LLM event, metered at their provider's client."""

import weakref
from collections.abc import AsyncIterator, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

from pydantic import BaseModel

from .._meter.call import Call
from .._meter.request import Request
from .._providers.estimate import Content
from .._providers.shapes import part
from .._values.usage import Reply
from . import _refusals, _reply, _request, _runs, _spans
from ._internals import frames, models, patching
from ._scope import Scope
from ._spans import Span

_WHY = "its structured_predict fires no event, so it can be neither read nor refused."


class Prediction:
    """One call of a structured method."""

    def __init__(
        self, model: Any, arguments: Mapping[str, Any], scope: Scope, outer: _runs.Run | None
    ) -> None:
        self.model = model
        self.arguments = arguments
        self.scope = scope
        self.outer = outer
        self.is_metered = False  # Whether an event or the client has shown us its request.

    def request(self) -> Request:
        content = Content()
        with suppress(Exception):
            content.add_schema(self.arguments["output_cls"])
            values = self.arguments.get("prompt_args", {})
            _request.add_messages(content, self.arguments["prompt"].format_messages(**values))
        return Request(self.model.metadata.model_name, content, step=self.scope.step)

    def call(self) -> Call:
        return _runs.call_inside(self.outer, self.request(), self.scope.meters())


# Streams from methods that we do not know, which may yet fire an event.
_unknown_streams: set[Prediction] = set()


def enter(span: Span, arguments: Mapping[str, Any]) -> None:
    scope, outer = _runs.surroundings(span.model, span.model.callback_manager.handlers, span)
    if scope is None:
        return
    span.work = Prediction(span.model, arguments, scope, outer)
    family = models.family_of(span.model)
    for sync_path, async_path in models.EVENTLESS_METHODS.get(family, ()):
        streams = sync_path.endswith("stream")
        patching.wrap_client(span.model, sync_path, partial(_metered, streams))
        patching.wrap_client(span.model, async_path, partial(_ametered, streams))


def mark_metered(span: Span | None) -> None:
    """The structured calls around this point have shown us their request."""
    _mark_outwards(span)
    if _unknown_streams:
        for maker in _spans.makers.around_here():
            _mark_outwards(maker)


def _mark_outwards(span: Span | None) -> None:
    while span:
        if type(span.work) is Prediction:
            span.work.is_metered = True
        span = span.parent


def leave(span: Span, result: Any) -> None:
    """An answer that came with no event, from a client that we do not know, is estimated."""
    prediction: Prediction = span.work
    if prediction.is_metered:
        return
    if isinstance(result, BaseModel):
        mark_metered(span)
        prediction.call().end(Reply(doubt=_WHY), Content([result.model_dump_json()]))
    elif frames.stream_in(result) and models.is_unknown_method(span.model, span.id):
        mark_metered(span.parent)
        _unknown_streams.add(prediction)
        weakref.finalize(result, _stream_gone, prediction)


def _stream_gone(prediction: Prediction) -> None:
    _unknown_streams.discard(prediction)
    if not prediction.is_metered:
        prediction.call().end_unseen(_WHY)


def _metered(streams: bool, send: Any) -> Any:
    def metered(*args: Any, **kwargs: Any) -> Any:
        with _refusals.noting():
            if not (call := _plan(kwargs, streams)):
                return send(*args, **kwargs)
            call.start()
            with _failing(call):
                reply = send(*args, **_with_limit(kwargs, call))
            return _chunks(reply, call) if streams else _end(call, reply)

    return metered


def _ametered(streams: bool, send: Any) -> Any:
    async def metered(*args: Any, **kwargs: Any) -> Any:
        with _refusals.noting():
            if not (call := _plan(kwargs, streams)):
                return await send(*args, **kwargs)
            _runs.watch_loop(call)
            await call.astart()
            with _failing(call):
                reply = await send(*args, **_with_limit(kwargs, call))
            return _achunks(reply, call) if streams else _end(call, reply)

    return metered


def _plan(kwargs: Mapping[str, Any], streams: bool) -> Call | None:
    span = _spans.current()
    if streams:  # Gemini's structured stream calls its client only when it is read.
        span = next(iter(_spans.makers.around_here()), None)
    if not (span and type(prediction := span.work) is Prediction):
        return None
    config = kwargs.get("config", {})
    if not isinstance(config, dict):
        return None  # Gemini's chat methods, which fire events, pass an object.
    mark_metered(span)
    request, meters = prediction.request(), prediction.scope.meters()
    options = {**kwargs, **config, "system": None, "response_schema": None}
    _request.read_options(request, prediction.model, options, meters)
    return _runs.call_inside(prediction.outer, request, meters)


def _with_limit(kwargs: dict[str, Any], call: Call) -> dict[str, Any]:
    if not call.is_lowered:
        return kwargs
    if "config" in kwargs:
        return kwargs | {"config": kwargs["config"] | {"max_output_tokens": call.output_limit}}
    name = "max_tokens" if "messages" in kwargs else "max_output_tokens"
    return kwargs | {name: call.output_limit}


def _chunks(stream: Iterator[Any], call: Call) -> Iterator[Any]:
    chunk = None
    with _failing(call):
        for chunk in stream:
            call.progress(part(chunk, "text") or "")
            yield chunk
    with _refusals.noting():
        _end(call, chunk)


async def _achunks(stream: AsyncIterator[Any], call: Call) -> AsyncIterator[Any]:
    chunk = None
    with _failing(call):
        async for chunk in stream:
            call.progress(part(chunk, "text") or "")
            yield chunk
    with _refusals.noting():
        _end(call, chunk)


def _end(call: Call, reply: Any) -> Any:
    usage, served = _reply.read_raw(reply, call.request.model)
    if reached := call.end(Reply(usage, served)) if usage or call.chunks else call.end_unseen():
        reached.response = reply
        raise reached
    return reply


@contextmanager
def _failing(call: Call) -> Iterator[None]:
    try:
        yield
    except BaseException as error:
        usage, served = _reply.read_error(error, call.request.model)
        if usage:
            call.end(Reply(usage, served))
        call.fail(error)
        raise
