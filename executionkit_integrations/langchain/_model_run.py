"""What the core's `ModelRun` needs to know of a LangChain model."""

from typing import Any

from .._meter.call import Outcome
from .._meter.model_run import ModelRun
from .._meter.scope import Scope
from .._providers.options import with_limit
from .._values.usage import Reply
from . import _reply
from ._request import limit_field, read_request

# The packages whose requests the watcher is known to see, and to be able to change.
_HTTP_PACKAGES = {
    f"langchain_{name}" for name in ("openai", "anthropic", "ollama", "mistralai", "groq", "cohere")
}


def sends_http(code: object) -> bool:
    """Of a model's class or method."""
    return str(code.__module__).partition(".")[0] in _HTTP_PACKAGES


class LangChainRun(ModelRun):
    """Surrounds `_generate` or `_stream`, or their async forms."""

    model: Any

    def __init__(
        self,
        scope: Scope,
        model: Any,
        name: str,
        method: Any,
        args: Any,
        kwargs: Any,
        run_id: object,
    ) -> None:
        is_http = sends_http(method)
        request = read_request(scope, model, args, kwargs, is_http and scope.is_watched)
        request.run_id = None if run_id is None else str(run_id)
        super().__init__(scope, request, model)
        self.sends_http = is_http
        self.is_stream = "stream" in name
        self._name, self._method, self._args, self._kwargs = name, method, args, kwargs
        self._chunks: list[Any] = []
        self.takes_usage_chunk = "stream_usage" in vars(model) and is_http
        is_asked_here = self.takes_usage_chunk and scope.wants_stream_usage and not scope.is_watched
        if self.is_stream and is_asked_here and not model.stream_usage:
            self._use_a_copy({"stream_usage": True})

    def is_for(self, model: object, name: str) -> bool:
        return model is self.model and name == self._name

    def send(self) -> Any:
        return self._method(*self._args, **self._kwargs)

    def lower_limit(self, limit: int) -> None:
        if self.sends_http and self.scope.is_watched:
            return
        fields = vars(self.model)
        changes = {k: v for k, v in with_limit(fields, limit).items() if v is not fields[k]}
        self._use_a_copy(changes | {limit_field(self.model): limit})
        self._kwargs = with_limit(self._kwargs, limit)

    def _use_a_copy(self, changes: dict[str, Any]) -> None:
        """The user's model and its dicts must not change."""
        self.model = self.model.model_copy(update=changes)
        self._method = getattr(self.model, self._name)

    def text_of(self, chunk: Any) -> str:
        self._chunks.append(chunk)
        return _reply.text_of(chunk)

    def streamed_result(self) -> Any:
        return _reply.result_of(self._chunks)

    def as_response(self, result: Any) -> Any:
        return _reply.as_llm_result(result)

    def read(self, result: Any) -> Outcome:
        result = _reply.as_llm_result(result)
        if self.has_inner_runs and _reply.is_marked_cached(result):
            return Outcome()
        reply = _reply.read_result(result, _reply.usages_of(self._chunks))
        reply.is_deployment = reply.is_deployment or hasattr(self.model, "deployment_name")
        return Outcome(reply, _reply.content_of(result))

    def read_failure(self, error: BaseException) -> Outcome:
        reply = _reply.read_error(error)
        if reply.usage:
            return Outcome(reply)
        return Outcome(Reply(_reply.usage_so_far(_reply.usages_of(self._chunks))), error=error)
