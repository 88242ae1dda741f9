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
from .._meter.patching import argument
from .._meter.scope import Scope
from .._providers.fields import part
from .._values.errors import BudgetError
from . import _reply
from ._request import NOT_FINISHED, family_of, inner_model, last_results, read_request


class LlamaIndexRun(ModelRun):
    """Surrounds an LLM's public method, or the one in which an embedding model sends a request."""

    cuts_streams = False  # The reader is promised the whole reply, and then the error.
    model: Any

    def __init__(
        self, scope: Scope, model: Any, name: str, method: Any, args: Any, kwargs: Any
    ) -> None:
        super().__init__(scope, read_request(scope, model, name, args, kwargs), model)
        self.sends_http = bool(family_of(inner_model(model)))
        self.is_stream = "stream" in name
        self._name, self._method, self._args, self._kwargs = name, method, args, kwargs
        self._tool = current_tool()
        messages = argument(args, kwargs, 0, "messages") if name.endswith("chat") else None
        if self._tool and messages:
            results = (each.content or "" for each in last_results(messages))
            found = [text for text in results if text.removeprefix("Observation: ") != NOT_FINISHED]
            self._tool.found = found or self._tool.found
        self._misses = _cache_misses(method)
        self._chunks = _reply.Chunks(model, self.request.model)
        self.takes_usage_chunk = family_of(model) == "OpenAI"
        is_asked_here = self.takes_usage_chunk and scope.wants_stream_usage and not scope.is_watched
        if is_asked_here and name.endswith(("stream_chat", "stream_complete")):
            options = {"include_usage": True, **(kwargs.get("stream_options") or {})}
            self._kwargs = kwargs | {"stream_options": options}

    def is_for(self, model: object, name: str) -> bool:
        return model is self.model and name == self._name

    def send(self) -> Any:
        return self._method(*self._args, **self._kwargs)

    def lower_limit(self, limit: int) -> None:
        """Bedrock's requests are signed, so the watcher cannot change them."""
        if family_of(self.model) == "BedrockConverse" and "structured" not in self._name:
            self._kwargs = self._kwargs | {"max_tokens": limit}

    def text_of(self, chunk: Any) -> str:
        return self._chunks.add(chunk)

    def note_result(self, result: Any) -> None:
        response = self._chunks.last if self.is_stream else result
        text = part(part(response, "message"), "content") or part(response, "text")
        if self._tool and text and isinstance(text, str):
            self._tool.said = text

    def streamed_result(self) -> Any:
        return self._chunks.last

    def read(self, result: Any) -> Outcome:
        if self._misses is not None and self._misses == _cache_misses(self._method):
            return Outcome()  # The method's own cache answered.
        if self.request.embedding:
            return self.without_a_count()
        if self.is_stream:
            return Outcome(self._chunks.final_reply(), _reply.output_of(result))
        reply = _reply.read_response(result, self.model, self.request.model)
        return Outcome(reply, _reply.output_of(result))

    def read_failure(self, error: BaseException) -> Outcome:
        reply = self._chunks.reply()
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
