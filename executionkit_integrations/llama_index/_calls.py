"""Open LLM calls, by event id.

LlamaIndex often fires several nested start and end pairs for one request. The outermost
reserves, as only it may be able to wait, and hands its `Call` down to the pair inside it.
"""

import asyncio
import weakref
from collections import OrderedDict
from collections.abc import AsyncGenerator, Generator, Mapping, Sequence
from typing import Any

from llama_index.core.callbacks import EventPayload

from .._call import Call
from .._errors import BudgetError, BudgetExceededError
from .._handler import Handler
from .._request import Request
from . import _gate, _internals, _refusals, _reply, _spans
from ._internals import family_of
from ._request import ask_for_stream_usage, read_request, set_limit
from ._scope import BLOCK, Scope
from ._spans import Span

_MOST_RECENT = 1024
_ASYNC_METHODS = ("achat", "acomplete", "astream_chat", "astream_complete")

_open: dict[str, "Pair"] = {}
_recent: OrderedDict[str, None] = OrderedDict()
streams_by_span: dict[str | None, "Pair"] = {}
_streams_by_frame: dict[int, "Pair"] = {}


class Pair:
    """One start event, until its end."""

    def __init__(self, key: str, scope: Scope, span: Span | None, outer: "Pair | None") -> None:
        self.key = key
        self.scope = scope
        self.outer = outer
        self.model: Any = span.model if span else None
        self.method = span.method if span else ""
        self.span_id = span.id if span else ""
        self.frame_id = 0
        self.kwargs: dict[str, Any] = {}  # The very dict that the model is about to be called with.
        self.call: Call | None = None  # None once it has been handed down.
        self.is_open = True
        self.must_wait = False
        self.last_chunk: Any = None
        self.chunk_with_usage: Any = None
        self.opening: Any = None  # An Anthropic stream's first event, which LlamaIndex drops.
        self.reached: BudgetExceededError | None = None  # From a pair inside this one.

    def begin(self, payload: Mapping[str, Any]) -> None:
        meters = self.scope.meters()
        self.kwargs = payload.get(EventPayload.ADDITIONAL_KWARGS, self.kwargs)
        if family_of(self.model) == "StructuredLLM":
            # It sends nothing itself, but the model inside may fire no event to refuse at.
            for meter in meters:
                if not (meter.route.slowest.is_shared and asyncio._get_running_loop()):
                    meter.check("The structured call")
            return
        outer = self.outer
        if outer and outer.call and outer.model is self.model and outer.call.meters == meters:
            self.call, outer.call = outer.call, None
            self._prepare()
            return
        self.call = call = call_inside(
            outer, read_request(payload, self.model, self.scope.step, meters), self.scope
        )
        if self.method not in _ASYNC_METHODS:
            self.start()
        elif call.try_start():
            self._prepare()
        else:
            self.must_wait = True
            _gate.install(self.model)

    def start(self) -> None:
        assert self.call
        self.must_wait = False
        self.call.start()
        self._prepare()

    async def astart(self) -> None:
        assert self.call
        self.must_wait = False
        try:
            await self.call.astart()
        except BudgetError as error:
            _refusals.noted(error)
            raise
        self._prepare()

    def note(self, chunk: Any) -> None:
        if self.call:
            self.last_chunk = chunk
            self.call.progress(_reply.text_of(chunk))
            if _reply.has_usage(chunk):
                self.chunk_with_usage = chunk

    def watch(self, stream: Any) -> None:
        """No event comes for a stream that is never read."""
        self.frame_id = _internals.frame_id(stream)
        streams_by_span[self.span_id] = _streams_by_frame[self.frame_id] = self
        weakref.finalize(stream, _dropped, self.key)
        if self.call:
            reference = weakref.ref(stream)
            self.call.is_reader_away = lambda: not _internals.is_running(reference())

    def end(self, response: Any) -> BudgetExceededError | None:
        error = self.reached
        if self.close() and (call := self.call):
            usage, served = self._read(response, call)
            reply = None if usage else _reply.content_of(response)
            error = call.end(usage, served, reply) or error
        if error:
            error.response = response
            if self.outer and self.outer.is_open:
                # The caller asked the outer method, so the error should carry that one's reply.
                self.outer.reached = error
                return None
        return error

    def fail(self, error: BaseException) -> None:
        if not (self.close() and (call := self.call)):
            return
        usage, served = self._read(self.last_chunk, call)
        is_whole = _reply.is_last(self.chunk_with_usage)
        if isinstance(error, Exception) and not is_whole:
            lost = _reply.read_error(error, call.request.model)
            # In a stream, what the traceback holds is one chunk, which may not be the last.
            if lost.usage:
                usage, served = lost
                is_whole = self.last_chunk is None or family_of(self.model) == "GoogleGenAI"
        if usage:
            why = f"it ended early ({type(error).__name__}), before the provider's last count."
            call.end(usage, served, estimated=not is_whole, why=why)
        else:
            call.fail(error, billed=True if self.last_chunk else None)

    def release(self) -> None:
        if self.close() and self.call:
            self.call.release()

    def close(self) -> bool:
        """Returns whether it was still open."""
        if _open.pop(self.key, None) is None:
            return False
        self.is_open = False
        if self.frame_id:
            streams_by_span.pop(self.span_id, None)
            _streams_by_frame.pop(self.frame_id, None)
        _remember(self.key)
        return True

    def _prepare(self) -> None:
        if self.call and self.call.is_lowered:
            set_limit(self.model, self.kwargs, self.call.output_limit)
        if "stream" in self.method and all(
            vars(handler).get("_stream_usage", True) for handler in self.scope.handlers()
        ):
            ask_for_stream_usage(self.model, self.kwargs)

    def _read(self, response: Any, call: Call) -> _reply.Reply:
        asked = call.request.model
        if self.opening:
            return _reply.read_anthropic_stream(self.opening, self.chunk_with_usage)
        return _reply.read_response(self.chunk_with_usage or response, asked)


def start(key: str, payload: Mapping[str, Any], handlers: Sequence[Handler]) -> None:
    """Raises BudgetError if the call must not be sent."""
    if key in _open or (pair := _new_pair(key, handlers)) is None:
        return
    _open[key] = pair
    try:
        pair.begin(payload)
    except BaseException:
        pair.release()
        raise


def end(
    key: str, payload: Mapping[str, Any], handlers: Sequence[Handler]
) -> BudgetExceededError | None:
    pair = _open.get(key)
    error = payload.get(EventPayload.EXCEPTION)
    if pair is None:
        if error is not None or key in _recent:
            return None
        # A `with` block counts only what starts in it, but a handler counts any end it is told.
        span = _spans.current()
        scope = Scope(None, handlers, span.step if span else "")
        if scope.is_empty():
            return None
        pair = _open[key] = Pair(key, scope, None, None)
        meters = scope.meters()
        pair.call = Call(read_request(payload, None, scope.step, meters), meters)
    if error is not None:
        pair.fail(error)
        return None
    return pair.end(payload.get(EventPayload.RESPONSE) or payload.get(EventPayload.COMPLETION))


def leave(pair: Pair, result: Any) -> None:
    """The pair's span has ended. If its end event has not come, it is a stream or was not sent."""
    if pair.is_open:
        if isinstance(result, Generator | AsyncGenerator):
            pair.watch(result)
        else:
            pair.release()


def enclosing(span: Span | None) -> Pair | None:
    """The open pair that the present code is running inside."""
    while span := _spans.nearest(Pair, span):
        if span.work.is_open:
            return span.work  # type: ignore[no-any-return]
        span = span.parent
    # A wrapper's stream calls the model inside it only when read, after its span has ended.
    return _internals.running_among(_streams_by_frame) if _streams_by_frame else None


def scope_of(model: Any, handlers: Sequence[Any], span: Span | None, outer: Pair | None) -> Scope:
    attached = [each for each in handlers if isinstance(each, Handler)]
    attached += _gate.attached_to(model)
    scope = Scope(BLOCK.get(), attached, span.step if span else "")
    return scope.inside(outer.scope) if outer else scope


def call_inside(outer: Pair | None, request: Request, scope: Scope) -> Call:
    """A call that has yet to start. It takes the place of its wrapper's."""
    if outer and (call := outer.call):
        outer.call = None
        try:
            call.revise(request, scope.meters())
        except BaseException:
            call.release()
            raise
        return call
    return Call(request, scope.meters())


def _new_pair(key: str, handlers: Sequence[Handler]) -> Pair | None:
    span = _spans.current()
    own = span if span and span.kind == "llm" and span.work is None else None
    outer = enclosing(span) or (_stream_fed_by(own) if own else None)
    scope = scope_of(own and own.model, handlers, span, outer)
    if scope.is_empty():
        return None
    pair = Pair(key, scope, own, outer)
    if own:
        own.work = pair
    return pair


def _stream_fed_by(span: Span) -> Pair | None:
    """LangChainLLM streams a completion by calling `complete` in a thread with no context."""
    if span.parent is None and family_of(span.model) == "LangChainLLM":
        for pair in list(_open.values()):
            if pair.model is span.model and pair.method == "stream_complete" and pair.call:
                return pair
    return None


def _dropped(key: str) -> None:
    if pair := _open.get(key):
        if pair.last_chunk or _internals.sends_before_it_is_read(pair.model, pair.method):
            pair.fail(GeneratorExit())
        else:
            pair.release()


def _remember(key: str) -> None:
    if key:
        _recent[key] = None
        if len(_recent) > _MOST_RECENT:
            _recent.popitem(last=False)
