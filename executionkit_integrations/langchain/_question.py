"""An agent's model request, as the core's rule for on_limit="answer" needs it."""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import wrapt
from langchain_core.messages import AIMessage, BaseMessage, HumanMessage, ToolMessage
from langchain_core.runnables import ensure_config
from langchain_core.utils.function_calling import convert_to_openai_tool

from .._meter.answer import Question, Shortening
from .._meter.request import Request
from .._meter.scope import Scope
from .._providers.fields import part
from . import _history
from ._model_run import sends_http
from ._request import read_request
from ._scope import scope_of


class ModelQuestion(Question):
    def __init__(self, request: Any, send: Callable[[Any], Any], prompt: str) -> None:
        self.prompt = prompt
        self._request = request
        self._send = send
        self._model, self._bound = _unwrapped(request.model)
        scope = scope_of({}, self._model)
        assert scope
        self.scope: Scope = scope

    def request(self, shortening: Shortening | None) -> Request:
        system = [self._request.system_message] if self._request.system_message else []
        messages = [*system, *self._messages(shortening)]
        is_lowered_on_the_wire = self.scope.is_watched and sends_http(type(self._model))
        return read_request(
            self.scope, self._model, [messages], self._keywords, is_lowered_on_the_wire
        )

    def send(self, shortening: Shortening | None) -> Any:
        if shortening is None:
            return self._send(self._request)
        model = _Answering(self._request.model, self._request.tools, _way_to_forbid(self._model))
        return self._send(self._request.override(model=model, messages=self._messages(shortening)))

    @cached_property
    def _keywords(self) -> dict[str, Any]:
        tools = [
            each if isinstance(each, dict) else convert_to_openai_tool(each)
            for each in self._request.tools
        ]
        schema = part(self._request.response_format, "schema")
        return (
            self._bound
            | dict(self._request.model_settings)
            | {"tools": tools, "response_format": schema}
        )

    def _messages(self, shortening: Shortening | None) -> list[BaseMessage]:
        messages: list[BaseMessage] = self._request.messages
        if shortening is None:
            return messages
        first = (
            0 if shortening.includes_older else len(messages) - len(_history.last_answers(messages))
        )
        shortened = [_shortened(each, shortening) for each in messages[first:]]
        # Mistral rejects a user's message straight after a tool's.
        between = [AIMessage("Noted.")] if "mistral" in _kind_of(self._model) else []
        return [*messages[:first], *shortened, *between, HumanMessage(self.prompt)]


def _shortened(message: BaseMessage, shortening: Shortening) -> BaseMessage:
    if not isinstance(message, ToolMessage):
        return message
    text = shortening.of(message.text)
    keeps_media = text == message.text and shortening.most_bytes > 0
    return message if keeps_media else message.model_copy(update={"content": text or "(left out)"})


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


def _kind_of(model: Any) -> str:
    return " ".join(kind.__name__ for kind in type(model).__mro__).lower()


def _way_to_forbid(model: Any) -> object:
    """The `tool_choice` that forbids tool calls. Bedrock's Converse API has none."""
    kind = _kind_of(model)
    if "converse" in kind or part(model, "beta_use_converse_api"):
        return None
    if "anthropic" in kind or "bedrock" in kind:
        return {"type": "none"}
    return "NONE" if "cohere" in kind else "none"


class _Answering(wrapt.ObjectProxy):  # type: ignore[type-arg]
    """A model that may call no tool but a response format's own, which the agent adds to them."""

    def __init__(self, model: Any, tools: Sequence[Any], forbidding: object) -> None:
        super().__init__(model)
        self._self_tools, self._self_forbidding = tools, forbidding

    def bind_tools(self, tools: Sequence[Any], **options: Any) -> Any:
        own = {id(each) for each in self._self_tools}
        formats = [each for each in tools if id(each) not in own]
        if options.get("tool_choice") != "any" or not formats:
            options["tool_choice"] = self._self_forbidding if tools else None
        elif len(formats) == 1:
            options["tool_choice"] = formats[0].name
        else:
            tools = formats  # No API can require one of some tools and forbid the others.
        return self.__wrapped__.bind_tools(tools, **options)
