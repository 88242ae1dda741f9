"""What the core's `ModelRun` needs to know of a LlamaIndex model."""

from typing import Any

from llama_index.core.callbacks import CallbackManager, CBEventType, EventPayload
from llama_index.core.instrumentation.events.exception import ExceptionEvent
from llama_index.core.instrumentation.events.llm import LLMChatStartEvent
from llama_index_instrumentation import get_dispatcher

from .._meter.agent import current_tool
from .._meter.call import Outcome
from .._meter.handler import Handler
from .._meter.model_run import ModelRun
from .._meter.scope import Scope
from .._meter.wrapped import Wrapped
from .._providers.fields import part
from .._values.errors import BudgetError
from .._values.usage import Reply
from . import _reply
from ._request import NOT_FINISHED, family_of, inner_model, last_results, read_request


class LlamaIndexRun(ModelRun):
    """Surrounds an LLM's public method, or the one in which an embedding model sends a request."""

    cuts_streams = False  # The reader is promised the whole reply, and then the error.
    model: Any

    def __init__(self, scope: Scope, call: Wrapped) -> None:
        model, name = call.instance, call.name
        super().__init__(scope, read_request(scope, model, name, call.args, call.kwargs), model)
        self.wrapped = call
        self.sends_http = bool(family_of(inner_model(model)))
        self.is_stream = "stream" in name
        self.takes_usage_chunk = family_of(model) == "OpenAI"
        self._tool = current_tool()
        self._misses = _cache_misses(call.method)
        self._last_chunk: object = None
        # Only the provider's part of each chunk is kept, as the rest repeats all the text so far.
        self._events: list[object] = []
        is_asked_here = self.takes_usage_chunk and scope.wants_stream_usage and not scope.is_watched
        if is_asked_here and name.endswith(("stream_chat", "stream_complete")):
            options = {"include_usage": True, **(call.kwargs.get("stream_options") or {})}
            call.kwargs = call.kwargs | {"stream_options": options}
        if self._tool and name.endswith("chat") and (messages := call.argument(0, "messages")):
            results = (each.content or "" for each in last_results(messages))
            found = [text for text in results if text.removeprefix("Observation: ") != NOT_FINISHED]
            self._tool.found = found or self._tool.found

    def lower_limit(self, limit: int) -> None:
        """Bedrock's requests are signed, so the watcher cannot change them."""
        if family_of(self.model) == "BedrockConverse" and "structured" not in self.wrapped.name:
            self.wrapped.kwargs = self.wrapped.kwargs | {"max_tokens": limit}

    def text_of(self, chunk: Any) -> str:
        self._last_chunk = chunk
        self._events.append(getattr(chunk, "raw", None))
        return _reply.text_of(chunk, self.model)

    def streamed_result(self) -> Any:
        return self._last_chunk

    def note_result(self, result: Any) -> None:
        if self._tool:
            response = self._last_chunk or result
            text = part(part(response, "message"), "content") or part(response, "text")
            self._tool.said = text if text and isinstance(text, str) else self._tool.said

    def read(self, result: Any) -> Outcome:
        if self._misses is not None and self._misses == _cache_misses(self.wrapped.method):
            return Outcome()  # The method's own cache answered.
        if self.request.embedding:
            return self.without_a_count()
        if self.is_stream:
            reply = _reply.as_whole(self._reply_so_far(), self.model)
        else:
            reply = _reply.read_response(result, self.model, self.request.model)
        return Outcome(reply, _reply.output_of(result))

    def _reply_so_far(self) -> Reply:
        return _reply.read_stream(self._events, self._last_chunk, self.model, self.request.model)

    def read_failure(self, error: BaseException) -> Outcome:
        reply = self._reply_so_far()
        is_whole = reply.usage and not reply.is_running
        return Outcome(reply) if is_whole else Outcome(reply, error=error)

    def report_failure(self, error: BaseException, has_started: bool) -> None:
        """Tracers hear of a refusal as of a call that started and failed."""
        dispatcher = get_dispatcher()
        if not (has_started or self.request.embedding):
            start = LLMChatStartEvent(messages=[], additional_kwargs={}, model_dict={})
            dispatcher.event(start)
            handlers = self.model.callback_manager.handlers
            others = CallbackManager([])
            others.handlers = [each for each in handlers if not isinstance(each, Handler)]
            payload: Any = {EventPayload.MESSAGES: [], EventPayload.SERIALIZED: {}}
            event_id = others.on_event_start(CBEventType.LLM, payload)
            others.on_event_end(CBEventType.LLM, {EventPayload.EXCEPTION: error}, event_id)
        if not has_started or (isinstance(error, BudgetError) and not self.is_stream):
            dispatcher.event(ExceptionEvent(exception=error))


def _cache_misses(method: Any) -> int | None:
    """How often a method with `lru_cache` has really run; None if it has no such cache."""
    return method.cache_info().misses if hasattr(method, "cache_info") else None
