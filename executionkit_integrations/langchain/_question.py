"""An agent's model request, as the core's rule for on_limit="answer" needs it."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from contextvars import ContextVar
from functools import cached_property
from typing import Any

from langchain_core.messages import AIMessage, BaseMessage, HumanMessage, ToolMessage
from langchain_core.runnables import ensure_config
from langchain_core.utils.function_calling import convert_to_openai_tool

from .._meter.patching import argument
from .._meter.question import BEFORE_THE_PROMPT, Question, Shortening
from .._meter.request import Request
from .._meter.scope import Scope
from .._meter.threads import setting
from .._providers.fields import part
from . import _history
from ._model_run import sends_http
from ._request import read_request
from ._scope import scope_of

# While an agent gives its answer, the names of its tools.
_FORBIDDEN: ContextVar[frozenset[object]] = ContextVar("executionkit_tools", default=frozenset())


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
        with self._forbidding_tools():
            return self._send(self._request.override(messages=self._messages(shortening)))

    def is_of_use(self, reply: Any) -> bool:
        message = reply.result[0]
        return bool(message.text or message.tool_calls) and not message.invalid_tool_calls

    def asked_again(self, state: Any) -> "ModelQuestion":
        """This question, with the messages that the agent's state has gained since."""
        known = {each.id for each in self._request.state["messages"]}
        new = [each for each in state["messages"] if each.id not in known]
        request = self._request.override(messages=[*self._request.messages, *new], state=state)
        return type(self)(request, self._send, self.prompt)

    def _forbidding_tools(self) -> AbstractContextManager[None]:
        return setting(_FORBIDDEN, frozenset(map(_name_of, self._request.tools)))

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
        return [
            *messages[:first],
            *shortened,
            AIMessage(BEFORE_THE_PROMPT),
            HumanMessage(self.prompt),
        ]


class AsyncModelQuestion(ModelQuestion):
    async def send(self, shortening: Shortening | None) -> Any:
        if shortening is None:
            return await self._send(self._request)
        with self._forbidding_tools():
            return await self._send(self._request.override(messages=self._messages(shortening)))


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


def forbid_tools(method: Any, model: Any, args: Any, kwargs: Any) -> Any:
    """Surrounds `bind_tools`, as middleware inside ours may put another model in the agent's place.

    An answering model may call no tool but a response format's own, which the agent adds to them.
    """
    forbidden = _FORBIDDEN.get()
    tools = argument(args, kwargs, 0, "tools") if forbidden else ()
    formats = [each for each in tools if _name_of(each) not in forbidden]
    if len(formats) == len(tools):
        return method(*args, **kwargs)
    options = {name: value for name, value in kwargs.items() if name != "tools"}
    if options.get("tool_choice") != "any" or not formats:
        options["tool_choice"] = _way_to_forbid(model)
    elif len(formats) == 1:
        options["tool_choice"] = formats[0].name
    else:
        tools = formats  # No API can require one of some tools and forbid the others.
    with setting(_FORBIDDEN, frozenset()):  # The method may call its base class's.
        return method(tools, **options)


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
