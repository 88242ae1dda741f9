"""An agent's model request, as the core's rule for on_limit="answer" needs it."""

from collections.abc import Callable, Sequence
from typing import Any

from langchain_core.messages import AIMessage, HumanMessage, ToolMessage
from langchain_core.runnables import ensure_config
from langchain_core.utils.function_calling import convert_to_openai_tool

from .._meter.question import ANSWERING, BEFORE_THE_PROMPT, Question
from .._meter.request import Request
from .._meter.threads import setting
from .._meter.wrapped import Wrapped
from .._providers.fields import part
from ._request import read_request, sends_http
from ._scope import scope_of


class ModelQuestion(Question):
    def __init__(self, request: Any, send: Callable[[Any], Any], prompt: str) -> None:
        self._model, bound = _unwrapped(request.model)
        scope = scope_of({}, self._model)
        assert scope
        super().__init__(scope, request.messages, prompt)
        self.tools = request.tools
        self._request, self._send = request, send
        schemas = [
            each if isinstance(each, dict) else convert_to_openai_tool(each) for each in self.tools
        ]
        declared = {"tools": schemas, "response_format": part(request.response_format, "schema")}
        self._keywords = {**bound, **request.model_settings, **declared}

    def request_with(self, messages: Sequence[Any]) -> Request:
        system = [self._request.system_message] if self._request.system_message else []
        is_http = sends_http(type(self._model))
        return read_request(self.scope, self._model, [*system, *messages], self._keywords, is_http)

    def send(self, messages: Sequence[Any]) -> Any:
        return self._send(self._request.override(messages=messages))

    def result_in(self, message: Any) -> str | None:
        return message.text if isinstance(message, ToolMessage) else None

    def with_text(self, result: Any, text: str) -> Any:
        return result.model_copy(update={"content": text})

    def closing_messages(self) -> list[Any]:
        return [AIMessage(BEFORE_THE_PROMPT), HumanMessage(self.prompt)]

    def is_of_use(self, reply: Any) -> bool:
        message = reply.result[0]
        return bool(message.text or message.tool_calls) and not message.invalid_tool_calls

    def asked_again(self, state: Any) -> "ModelQuestion":
        """This question, with the messages that the agent's state has gained since."""
        known = {each.id for each in self._request.state["messages"]}
        new = [each for each in state["messages"] if each.id not in known]
        request = self._request.override(messages=[*self.messages, *new], state=state)
        return ModelQuestion(request, self._send, self.prompt)


def _unwrapped(model: Any) -> tuple[Any, dict[str, Any]]:
    """The chat model inside bindings and configurable models, and the keywords bound to it."""
    fields = vars(model)
    if "bound" in fields:
        inner, keywords = _unwrapped(model.bound)
        return inner, keywords | model.kwargs
    if "_configurable_fields" in fields:  # From `init_chat_model`.
        return _unwrapped(model._model(ensure_config()))
    if "default" in fields:  # From `configurable_fields` or `configurable_alternatives`.
        return _unwrapped(model.prepare(ensure_config())[0])
    return _unwrapped(model.runnable) if "fallbacks" in fields else (model, {})


def forbid_tools(call: Wrapped) -> Any:
    """Surrounds `bind_tools`, as middleware inside ours may put another model in the agent's place.

    An answering model may call no tool but a response format's own, which the agent adds to them.
    """
    question = ANSWERING.get()
    if not isinstance(question, ModelQuestion):
        return call.proceed()
    tools, forbidden = call.argument(0, "tools"), set(map(_name_of, question.tools))
    formats = [each for each in tools if _name_of(each) not in forbidden]
    if len(formats) == len(tools):
        return call.proceed()
    options = {name: value for name, value in call.kwargs.items() if name != "tools"}
    if options.get("tool_choice") != "any" or not formats:
        options["tool_choice"] = _way_to_forbid(call.instance)
    elif len(formats) == 1:
        options["tool_choice"] = formats[0].name
    else:
        tools = formats  # No API can require one of some tools and forbid the others.
    with setting(ANSWERING, None):  # The method may call its base class's.
        return call.method(tools, **options)


def _name_of(tool: Any) -> object:
    return part(tool, "name") or id(tool)


def _way_to_forbid(model: Any) -> object:
    """The `tool_choice` that forbids tool calls. Bedrock's Converse API has none."""
    kind = " ".join(each.__name__ for each in type(model).__mro__).lower()
    if "converse" in kind or part(model, "beta_use_converse_api"):
        return None
    if "anthropic" in kind or "bedrock" in kind:
        return {"type": "none"}
    return "NONE" if "cohere" in kind else "none"
