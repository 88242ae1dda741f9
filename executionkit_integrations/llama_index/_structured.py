"""`structured_predict` calls that fire no LLM event, metered at their provider's client."""

from collections.abc import AsyncIterator, Iterator, Mapping
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import partial
from typing import Any

from pydantic import BaseModel

from .._call import Call
from .._errors import BudgetError
from .._estimate import Content
from .._request import Request
from .._shapes import part
from . import _calls, _internals, _refusals, _reply, _request, _spans
from ._spans import Span


class Prediction:
    """One call of a structured method."""

    def __init__(self, span: Span, arguments: Mapping[str, Any]) -> None:
        model: Any = span.model
        self.model = model
        self.outer = _calls.enclosing(span)
        handlers = model.callback_manager.handlers
        self.scope = _calls.scope_of(self.model, handlers, span, self.outer)
        self.arguments = arguments
        self.is_metered = False  # Whether an event or the client has shown us its request.


# Gemini's structured stream calls its client only when read, after its span has ended.
_LAST_STREAM: ContextVar[Prediction | None] = ContextVar("executionkit_structured", default=None)


def enter(span: Span, arguments: Mapping[str, Any]) -> None:
    prediction = Prediction(span, arguments)
    family = _internals.family_of(span.model)
    if family == "GoogleGenAI" and "stream" in span.method:
        _LAST_STREAM.set(None if prediction.scope.is_empty() else prediction)
    if prediction.scope.is_empty():
        return
    span.work = prediction
    for sync_path, async_path in _internals.EVENTLESS_METHODS.get(family, ()):
        streams = sync_path.endswith("stream")
        _internals.wrap_client(span.model, sync_path, partial(_metered, streams))
        _internals.wrap_client(span.model, async_path, partial(_ametered, streams))


def mark_metered(span: Span | None) -> None:
    while span := _spans.nearest(Prediction, span):
        span.work.is_metered = True
        span = span.parent


def leave(span: Span, result: Any) -> None:
    """An answer that came with no event, from a client that we do not know, is estimated."""
    prediction: Prediction = span.work
    if prediction.is_metered or not isinstance(result, BaseModel):
        return
    mark_metered(span)
    arguments, content = prediction.arguments, Content()
    with suppress(Exception):
        content.add_schema(arguments["output_cls"])
        messages = arguments["prompt"].format_messages(**arguments.get("prompt_args", {}))
        _request.add_messages(content, messages)
    request = Request(prediction.model.metadata.model_name, content, step=span.step)
    why = "its structured_predict fires no event, so it can be neither read nor refused."
    call = _calls.call_inside(prediction.outer, request, prediction.scope)
    call.end(reply=Content([result.model_dump_json()]), why=why)


def _metered(streams: bool, send: Any) -> Any:
    def metered(*args: Any, **kwargs: Any) -> Any:
        with _noting_refusals():
            if not (call := _plan(kwargs, streams)):
                return send(*args, **kwargs)
            call.start()
            with _failing(call):
                reply = send(*args, **_with_limit(kwargs, call))
            return _chunks(reply, call) if streams else _end(call, reply)

    return metered


def _ametered(streams: bool, send: Any) -> Any:
    async def metered(*args: Any, **kwargs: Any) -> Any:
        with _noting_refusals():
            if not (call := _plan(kwargs, streams)):
                return await send(*args, **kwargs)
            await call.astart()
            with _failing(call):
                reply = await send(*args, **_with_limit(kwargs, call))
            return _achunks(reply, call) if streams else _end(call, reply)

    return metered


def _plan(kwargs: Mapping[str, Any], streams: bool) -> Call | None:
    span = _spans.current()
    prediction = span.work if span and type(span.work) is Prediction else None
    config = kwargs.get("config", {})
    if not isinstance(config, dict):
        return None  # Gemini's chat methods, which fire events, pass an object.
    if streams and not prediction and (last := _LAST_STREAM.get()):
        prediction = last if last.arguments["output_cls"] is config.get("response_schema") else None
    if not prediction:
        return None
    mark_metered(span)
    model, scope = prediction.model, prediction.scope
    request = Request(model.metadata.model_name, Content(messages=1), step=scope.step)
    with suppress(Exception):
        arguments = prediction.arguments
        request.content.add_schema(arguments["output_cls"])
        messages = arguments["prompt"].format_messages(**arguments.get("prompt_args", {}))
        _request.add_messages(request.content, messages)
    options = {**kwargs, **config, "system": None, "response_schema": None}
    _request.read_options(request, model, options, scope.meters())
    return _calls.call_inside(prediction.outer, request, scope)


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
    with _noting_refusals():
        _end(call, chunk)


async def _achunks(stream: AsyncIterator[Any], call: Call) -> AsyncIterator[Any]:
    chunk = None
    with _failing(call):
        async for chunk in stream:
            call.progress(part(chunk, "text") or "")
            yield chunk
    with _noting_refusals():
        _end(call, chunk)


def _end(call: Call, reply: Any) -> Any:
    usage, served = _reply.read_raw(reply, call.request.model)
    if usage is None and not call.chunks:
        usage = call.expected_usage(call.quotes[-1])
        reached = call.end(usage, served, estimated=True)
    else:
        reached = call.end(usage, served)
    if reached:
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
            call.end(usage, served)
        call.fail(error)
        raise


@contextmanager
def _noting_refusals() -> Iterator[None]:
    try:
        yield
    except BudgetError as error:
        _refusals.noted(error)
        raise
