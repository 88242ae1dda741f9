"""Embedding calls, counted at the methods that send them.

Their events will not do: the start has no text, the end no usage, a cache hit fires both, and
an async batch fires every start, then sends every request, then fires every end.
"""

import asyncio
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import replace
from typing import Any

from llama_index.core.base.embeddings.base import BaseEmbedding
from llama_index.core.callbacks import EventPayload

from .._meter.call import Call
from .._meter.request import Request
from .._providers.estimate import Content
from .._providers.fields import part
from .._providers.replies import read_reply
from .._values.errors import BudgetError, BudgetExceededError
from .._values.usage import Reply
from .._wire import owning
from . import _refusals, _runs, _spans
from ._internals import embeddings, events
from ._internals.events import Event
from ._internals.patching import Function
from ._scope import Scope, callbacks_of
from ._spans import Span
from ._surroundings import surroundings

_ESTIMATE = Reply(
    doubt="this embedding model does not pass on its provider's count. "
    "Give the handler a tokenizer."
)


class Job:
    """One call of a public method, which may send many requests."""

    def __init__(self) -> None:
        self.unsettled = 0
        self.all_settled = asyncio.Event()
        self.reached: BudgetExceededError | None = None  # To raise at an end event.
        self.refusal: BudgetError | None = None
        # What other handlers have heard start, and not yet end.
        self.open_events: dict[str, Event] = {}
        self.open_dispatches = 0


class _Sending:
    """One request, while it is being sent."""

    def __init__(
        self, method: Function, model: object, call: Call, scope: Scope, job: Job | None
    ) -> None:
        self.model = model
        self.call = call
        self.scope = scope
        self.job = job
        self.reply = _ESTIMATE
        self.is_under_way = False
        self._may_be_sent = False
        self._method = method

    @contextmanager
    def under_way(self) -> Iterator[None]:
        outer, misses = _SENDING.get(), embeddings.cache_misses(self._method)
        try:
            self.is_under_way = self._may_be_sent = True
            _SENDING.set(self)
            with owning(self.call):
                yield
        finally:
            self.is_under_way = False
            _SENDING.set(outer)
        if misses is not None and misses == embeddings.cache_misses(self._method):
            self.call.release()  # The method's own cache answered.

    def fail(self, error: BaseException) -> None:
        self.is_under_way = self.call.raises_at_end = False
        if self.reply.usage:
            self.call.end(self.reply)
        elif self._may_be_sent:
            self.call.fail(error)
        else:
            self.call.release()

    def add_reply(self, reply: Reply) -> None:
        if reply.usage and self.reply.usage:
            tokens = self.reply.usage.embedding_tokens + reply.usage.embedding_tokens
            reply = replace(reply, usage=reply.usage._replace(embedding_tokens=tokens))
        if reply.usage:
            self.reply = reply

    def report(self, reached: BudgetExceededError | None, vectors: object) -> None:
        if reached is None:
            return
        reached.response = vectors
        if self.job is None:
            raise reached
        # Raising later lets the model's cache keep what was paid for.
        self.job.reached = self.job.reached or reached


_SENDING: ContextVar[_Sending | None] = ContextVar("executionkit_embedding", default=None)
_async_sendings: set[_Sending] = set()


def enter(span: Span) -> None:
    if not span.method.startswith("_"):
        embeddings.wrap_request_methods(type(span.model), _send, _asend)
        if _sending() is None:
            span.work = Job()


def leave(job: Job, span_id: str, error: BaseException | None) -> None:
    """An async batch that fails ends none of the events that it started."""
    if isinstance(error, BudgetError):
        for event in list(job.open_events.values()):
            event.end_with(error)
        for _ in range(job.open_dispatches):
            events.dispatch_refusal(error, span_id)


def count_dispatches(change: int) -> None:
    span = _spans.current()
    if span and isinstance(span.work, Job):
        span.work.open_dispatches += change


def start(event: Event) -> None:
    span = _spans.current()
    if span and isinstance(span.work, Job) and event.manager:
        span.work.open_events[event.key] = event


def end(event: Event) -> BudgetExceededError | None:
    """Returns the error to raise."""
    span, job = _job_here()
    if job:
        job.open_events.pop(event.key, None)
    if not event.payload.get(EventPayload.CHUNKS) or _sending():
        return None
    model = span.model if span else None
    reached = None
    if not (span and (span.is_counted or part(model, "embeddings_cache"))):
        reached = _count_afterwards(event, model)
    if span is None or job is None:
        return reached
    job.reached = job.reached or reached
    if job.reached is None or job.open_events:
        return None
    if job.open_dispatches:
        events.dispatch_end(event, span.id)
    reached, job.reached = job.reached, None
    return reached


def _count_afterwards(event: Event, model: object) -> BudgetExceededError | None:
    """Some code other than the methods that we wrap has sent this request."""
    scope, _ = surroundings(model, event.handlers)
    if scope is None:
        return None
    content = Content([str(chunk) for chunk in event.payload[EventPayload.CHUNKS]])
    described = model or event.payload.get(EventPayload.SERIALIZED)
    why = "it went through no request method that we know, so a cap could not refuse it."
    reached = _new_call(described, content, scope).end(Reply(doubt=why))
    if reached:
        reached.response = event.payload.get(EventPayload.EMBEDDINGS)
    return reached


def _send(
    name: str, method: Function, instance: object, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> object:
    with _refusals.noting():
        sending = _plan(name, method, instance, [*args, *kwargs.values()])
        if sending is None:
            return method(*args, **kwargs)
        try:
            sending.call.start()
            with sending.under_way():
                vectors = method(*args, **kwargs)
            reached = sending.call.end(sending.reply)
        except BaseException as error:
            sending.fail(error)
            raise
        sending.report(reached, vectors)
        return vectors


async def _asend(
    name: str, method: Function, instance: object, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> object:
    with _refusals.noting():
        sending = _plan(name, method, instance, [*args, *kwargs.values()])
        if sending is None:
            return await method(*args, **kwargs)
        job = sending.job or Job()
        with _part_of(job, sending):
            if job.refusal is None:
                _runs.note_loop(sending.call)
                await sending.call.astart()
            if job.refusal is None:
                with sending.under_way():
                    vectors = await method(*args, **kwargs)
                sending.report(await sending.call.aend(sending.reply), vectors)
                return vectors
            sending.call.release()  # The caller will get no vectors, so pay for no more.
        # The first error ends the caller's wait, whose loop may then stop with requests in flight.
        await job.all_settled.wait()
        assert job.refusal
        raise job.refusal


@contextmanager
def _part_of(job: Job, sending: _Sending) -> Iterator[None]:
    """Keeps a refusal in the job, to be raised once all the job's requests have settled."""
    job.unsettled += 1
    job.all_settled.clear()
    try:
        _async_sendings.add(sending)
        yield
    except BaseException as error:
        sending.fail(error)
        if not isinstance(error, BudgetError):
            raise
        job.refusal = job.refusal or job.reached or error
    finally:
        _async_sendings.discard(sending)
        job.unsettled -= 1
        if not job.unsettled:
            job.all_settled.set()


def _plan(
    name: str, method: Function, instance: object, arguments: Sequence[Any]
) -> _Sending | None:
    span, job = _job_here()
    outer = _sending()
    # A static method or a class method is not told whose it is.
    model = instance if isinstance(instance, BaseEmbedding) else _model_here()
    if outer and outer.model is model and embeddings.cache_misses(method) is None:
        return None  # One of these methods often calls another.
    if outer is None and span is None and _is_sent_for_async_method(model):
        return None
    if span:
        span.is_counted = True
    scope, _ = surroundings(model, callbacks_of(model))
    if outer:  # That method only passes its texts on to this one.
        outer.call.release()
        scope = scope.inside(outer.scope) if scope else outer.scope
    if scope is None or model is None or not arguments:
        return None
    embeddings.hear_openai_replies(model, _hear_reply)
    content = _content_of(name, arguments[0])
    return _Sending(method, model, _new_call(model, content, scope), scope, job)


def _is_sent_for_async_method(model: object) -> bool:
    """An async method may run the sync one through `run_in_executor`, which loses the context."""
    return any(each.model is model and each.is_under_way for each in _async_sendings.copy())


def _content_of(method_name: str, argument: Any) -> Content:
    content = Content()
    for each in argument if method_name.endswith("embeddings") else [argument]:
        if "image" in method_name:
            content.add_media("image")
        else:
            content.texts.append(str(each))
    return content


def _new_call(model: object, content: Content, scope: Scope) -> Call:
    name = str(part(model, "model_name") or "")
    request = Request(name, content, step=scope.step, run_id=_spans.current_id(), embedding=True)
    return Call(request, scope.meters())


def _hear_reply(answer: object) -> None:
    sending = _sending()
    if sending:
        asked = sending.call.request.model
        sending.add_reply(read_reply(answer, asked=asked, kind="embedding"))


def _sending() -> _Sending | None:
    sending = _SENDING.get()
    # An interrupt can leave a finished request in the context.
    return sending if sending and sending.is_under_way else None


def _job_here() -> tuple[Span | None, Job | None]:
    for span in _spans.outwards(_spans.current()):
        if isinstance(span.work, Job):
            return span, span.work
    return None, None


def _model_here() -> object:
    spans = _spans.outwards(_spans.current())
    return next((span.model for span in spans if span.kind == "embedding"), None)
