"""Embedding calls, metered at the methods that send them.

Their events will not do: the start has no text, the end no usage, a cache hit fires both, and
an async batch fires every start, then sends every request, then fires every end.
"""

import asyncio
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import lru_cache, partial
from typing import Any

from llama_index.core.callbacks import EventPayload

from .._meter.call import Call
from .._meter.handler import Handler
from .._meter.request import Request
from .._providers.estimate import Content
from .._providers.shapes import part
from .._values.errors import BudgetError, BudgetExceededError
from .._values.usage import CallUsage, Reply
from . import _refusals, _runs, _spans
from ._internals import embeddings, models, patching
from ._scope import Scope
from ._spans import Span

_WHY = "this embedding model does not pass on its provider's count. Give the handler a tokenizer."


class Job:
    """One call of a public method, which may send many requests."""

    def __init__(self) -> None:
        self.has_requests = False
        self.unsettled = 0
        self.all_settled = asyncio.Event()
        self.reached: BudgetExceededError | None = None  # To raise at the next end event.
        self.refusal: BudgetError | None = None


class _Sending:
    """One request, while it is being sent."""

    def __init__(self, model: Any, content: Content, scope: Scope, job: Job | None) -> None:
        self.model = model
        self.scope = scope
        self.call = _new_call(model, content, scope)
        self.job = job
        self.usage: CallUsage | None = None
        self.result: Any = None

    @contextmanager
    def metered(self) -> Iterator[None]:
        token = _SENDING.set(self)
        try:
            yield
        except BaseException as error:
            if self.usage:
                self.call.end(Reply(self.usage))
            self.call.fail(error)
            raise
        finally:
            _SENDING.reset(token)
        if reached := self.call.end(Reply(self.usage) if self.usage else Reply(doubt=_WHY)):
            reached.response = self.result
            if not self.job:
                raise reached
            self.job.reached = self.job.reached or reached  # Let the cache keep what was paid for.


_SENDING: ContextVar[_Sending | None] = ContextVar("executionkit_embedding", default=None)


def enter(span: Span) -> None:
    _meter_class(type(span.model), models.family_of(span.model))  # type: ignore[arg-type]
    if not models.method_of(span.id).startswith("_") and not _SENDING.get():
        span.work = Job()


def end(payload: Mapping[str, Any], handlers: Sequence[Handler]) -> BudgetExceededError | None:
    chunks = payload.get(EventPayload.CHUNKS)
    if not chunks or _SENDING.get():
        return None
    span = _spans.nearest(Job, _spans.current())
    model = span.model if span else None
    if span and (span.work.has_requests or part(model, "embeddings_cache")):
        reached: BudgetExceededError | None = span.work.reached
        span.work.reached = None
        return reached
    # Some other code sent this request.
    scope, _ = _runs.surroundings(model, handlers, span)
    if scope is None:
        return None
    described = model or payload.get(EventPayload.SERIALIZED)
    if reached := _new_call(described, Content(list(map(str, chunks))), scope).end(
        Reply(doubt=_WHY)
    ):
        reached.response = payload.get(EventPayload.EMBEDDINGS)
    return reached


@lru_cache(maxsize=512)
def _meter_class(cls: type, family: str) -> None:
    for name in embeddings.EMBEDDING_REQUESTS:
        for method, metered in ((name, _metered), (f"_a{name[1:]}", _ametered)):
            if not embeddings.only_calls_another(cls, method):
                patching.wrap_method(cls, method, partial(metered, name))
    if family == "OpenAIEmbedding":
        sync_getter, async_getter = embeddings.OPENAI_CLIENT_GETTERS
        patching.wrap_method(cls, sync_getter, partial(_with_counting_client, _counted))
        patching.wrap_method(cls, async_getter, partial(_with_counting_client, _acounted))


def _metered(name: str, method: Any) -> Any:
    def metered(model: Any, *args: Any, **kwargs: Any) -> Any:
        send = partial(method.__get__(model, type(model)), *args, **kwargs)
        with _refusals.noting():
            if not (sending := _plan(model, name, (*args, *kwargs.values()))):
                return send()
            sending.call.start()
            with sending.metered():
                sending.result = send()
        return sending.result

    return metered


def _ametered(name: str, method: Any) -> Any:
    async def metered(model: Any, *args: Any, **kwargs: Any) -> Any:
        send = partial(method.__get__(model, type(model)), *args, **kwargs)
        with _refusals.noting():
            sending = _plan(model, name, (*args, *kwargs.values()))
            return await (_asend(sending, send) if sending else send())

    return metered


async def _asend(sending: _Sending, send: Any) -> Any:
    job = sending.job or Job()
    job.unsettled += 1
    job.all_settled.clear()
    try:
        if not job.refusal:
            _runs.watch_loop(sending.call)
            await sending.call.astart()
        if not job.refusal:
            with sending.metered():
                sending.result = await send()
            return sending.result
        sending.call.release()  # The caller will get no vectors, so pay for no more.
    except BudgetError as error:
        job.refusal = job.refusal or job.reached or error
    finally:
        job.unsettled -= 1
        if not job.unsettled:
            job.all_settled.set()
    # The first error ends the caller's wait, and its loop may then stop with requests in flight.
    await job.all_settled.wait()
    raise job.refusal


def _plan(model: Any, name: str, arguments: Sequence[Any]) -> _Sending | None:
    outer = _SENDING.get()
    if outer and outer.model is model:
        return None  # One of these methods often calls another.
    span = _spans.current()
    job: Job | None = around.work if (around := _spans.nearest(Job, span)) else None
    if job:
        job.has_requests = True
    handlers = getattr(part(model, "callback_manager"), "handlers", ())
    scope, _ = _runs.surroundings(model, handlers, span)
    if outer:  # That model only passes its texts on to this one.
        outer.call.release()
        scope = scope.inside(outer.scope) if scope else outer.scope
    if scope is None:
        return None
    inputs = arguments[0] if name.endswith("s") else arguments[:1]
    content = Content()
    for each in inputs:
        if "image" in name:
            content.add_media("image")
        else:
            content.texts.append(str(each))
    return _Sending(model, content, scope, job)


def _new_call(model: Any, content: Content, scope: Scope) -> Call:
    name = str(part(model, "model_name") or "")
    return Call(Request(name, content, step=scope.step, embedding=True), scope.meters())


def _with_counting_client(counted: Any, get_client: Any) -> Any:
    def get_counting_client(model: Any) -> Any:
        client = get_client(model)
        if _SENDING.get():
            patching.wrap_client(client, "embeddings.create", counted)
        return client

    return get_counting_client


def _counted(create: Any) -> Any:
    return lambda *args, **kwargs: _note_usage(create(*args, **kwargs))


def _acounted(create: Any) -> Any:
    async def counted(*args: Any, **kwargs: Any) -> Any:
        return _note_usage(await create(*args, **kwargs))

    return counted


def _note_usage(reply: Any) -> Any:
    tokens = part(part(reply, "usage"), "prompt_tokens")
    if (sending := _SENDING.get()) and type(tokens) is int and tokens > 0:
        before = sending.usage.embedding_tokens if sending.usage else 0
        sending.usage = CallUsage(embedding_tokens=before + tokens)
    return reply
