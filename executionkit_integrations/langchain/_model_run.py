"""What the core's `ModelRun` needs to know of a LangChain model."""

from typing import Any

from .._meter.agent import current_tool
from .._meter.call import Outcome
from .._meter.model_run import ModelRun
from .._meter.scope import Scope
from .._meter.wrapped import Wrapped
from .._providers.options import with_limit
from .._values.usage import Reply
from . import _reply
from ._history import last_answers
from ._request import limit_field, read_request, sends_http


class LangChainRun(ModelRun):
    """Surrounds `_generate` or `_stream`, or their async forms."""

    model: Any

    def __init__(self, scope: Scope, call: Wrapped, run_id: object) -> None:
        model, is_http = call.instance, sends_http(call.method)
        prompts = call.kwargs.get("prompts") or call.kwargs.get("prompt") or ()
        given = call.argument(0, "messages") or prompts
        super().__init__(scope, read_request(scope, model, given, call.kwargs, is_http), model)
        self.request.run_id = None if run_id is None else str(run_id)
        self.wrapped = call
        self.sends_http = is_http
        self.is_stream = "stream" in call.name
        self.takes_usage_chunk = is_http and "stream_usage" in vars(model)
        self._chunks: list[Any] = []
        is_asked_here = self.takes_usage_chunk and scope.wants_stream_usage and not scope.is_watched
        if self.is_stream and is_asked_here and not model.stream_usage:
            self._use_a_copy({"stream_usage": True})
        if (tool := current_tool()) and isinstance(given, list):
            found = [str(each.text) for each in last_answers(given) if each.status != "error"]
            tool.found = found or tool.found

    def lower_limit(self, limit: int) -> None:
        if self.sends_http and self.scope.is_watched:
            return
        fields = vars(self.model)
        changes = {k: v for k, v in with_limit(fields, limit).items() if v is not fields[k]}
        self._use_a_copy(changes | {limit_field(self.model): limit})
        self.wrapped.kwargs = with_limit(self.wrapped.kwargs, limit)

    def _use_a_copy(self, changes: dict[str, Any]) -> None:
        """The user's model and its dicts must not change."""
        self.model = self.model.model_copy(update=changes)
        self.wrapped.method = getattr(self.model, self.wrapped.name)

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
        reply = _reply.read_result(result, self._chunks)
        reply.is_deployment = reply.is_deployment or hasattr(self.model, "deployment_name")
        return Outcome(reply, _reply.content_of(result))

    def read_failure(self, error: BaseException) -> Outcome:
        reply = _reply.read_error(error)
        if reply.usage:
            return Outcome(reply)
        so_far = _reply.read_result(self.streamed_result(), self._chunks)
        return Outcome(Reply(so_far.usage), error=error)
