"""An agent's call of its model, as the core's rule for on_limit="answer" needs it."""

from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any

from llama_index.core.agent.utils import messages_to_xml_format
from llama_index.core.agent.workflow import ReActAgent
from llama_index.core.llms import ChatMessage

from .._meter.question import (
    BEFORE_THE_PROMPT,
    Question,
    Shortening,
    answer_limit,
    answer_of,
    bytes_of,
)
from .._meter.request import Request
from .._meter.scope import Scope
from .._meter.threads import setting
from ._request import family_of, is_tool_result, read_request

_REACT_FORM = " Reply in this form:\nThought: I can answer without using any more tools.\nAnswer: "

# The model that is giving an answer here.
_ANSWERING: ContextVar[object] = ContextVar("executionkit_llama_index_answering", default=None)


class AgentQuestion(Question):
    """`args` are those of the agent's method: perhaps its context, the messages, perhaps tools."""

    def __init__(
        self, scope: Scope, agent: Any, send: Callable[..., Any], args: Sequence[Any], prompt: str
    ) -> None:
        self.scope = scope
        self.prompt = prompt + (_REACT_FORM if isinstance(agent, ReActAgent) else "")
        self._llm = agent.llm
        self._send = send
        self._place = next(place for place, each in enumerate(args) if isinstance(each, list))
        self._args = args
        self._messages: list[ChatMessage] = args[self._place]
        tools = args[self._place + 1] if len(args) > self._place + 1 else ()
        self._tools = [tool.metadata.to_openai_tool(skip_length_check=True) for tool in tools]

    def request(self, shortening: Shortening | None) -> Request:
        messages = self._last_messages(shortening) if shortening else self._messages
        return read_request(self.scope, self._llm, "chat", [messages], {"tools": self._tools})

    async def send(self, shortening: Shortening | None) -> Any:
        if shortening is None:
            return await self._send(*self._args)
        args = list(self._args)
        args[self._place] = self._last_messages(shortening)
        with setting(_ANSWERING, self._llm):
            return await self._send(*args)

    def is_of_use(self, reply: Any) -> bool:
        message = reply.message
        has_calls = any(block.block_type == "tool_call" for block in message.blocks)
        return bool(message.content or has_calls or message.additional_kwargs.get("tool_calls"))

    def formatting(self, output_cls: type) -> Request:
        """Enough to format the answer, with the question but without the work between them."""
        bare = FormatQuestion(self.scope, self._send, self._messages, self._llm, output_cls)
        request = bare.request(Shortening(0, includes_older=True))
        limit = answer_limit(request)
        return answer_of(request.model, request.content.most_tokens() + bytes_of(limit), limit)

    def _last_messages(self, shortening: Shortening) -> list[ChatMessage]:
        messages = self._messages
        first = 0 if shortening.includes_older else _after_the_last_reply(messages)
        shortened = [_shortened(each, shortening) for each in messages[first:]]
        return [
            *messages[:first],
            *shortened,
            ChatMessage(role="assistant", content=BEFORE_THE_PROMPT),
            ChatMessage(role="user", content=self.prompt),
        ]


class FormatQuestion(Question):
    prompt = ""

    def __init__(
        self,
        scope: Scope,
        send: Callable[..., Any],
        messages: list[ChatMessage],
        llm: Any,
        output_cls: type,
    ) -> None:
        self.scope = scope
        self._send, self._messages, self._llm, self._output_cls = send, messages, llm, output_cls

    def request(self, shortening: Shortening | None) -> Request:
        messages = messages_to_xml_format(self._shortened(shortening))
        return read_request(self.scope, self._llm, "chat", [messages], {"format": self._output_cls})

    def send(self, shortening: Shortening | None) -> Any:
        return self._send(
            messages=self._shortened(shortening), llm=self._llm, output_cls=self._output_cls
        )

    def _shortened(self, shortening: Shortening | None) -> list[ChatMessage]:
        """The answer comes last, and ReAct's has all its reasoning before it."""
        *earlier, last = self._messages
        if shortening is None or not shortening.includes_older:
            return [_shortened(each, shortening) if shortening else each for each in self._messages]
        asked = [each for each in earlier if each.role in ("system", "user")]
        answer = (last.content or "").rpartition("\nAnswer: ")[2]
        return [*asked, ChatMessage(role=last.role, content=answer)]


def forbid_tools(method: Any, llm: Any, args: Any, kwargs: Any) -> Any:
    """Surrounds the making of a request's options. Bedrock and Ollama cannot forbid tools."""
    family = family_of(llm)
    if _ANSWERING.get() is llm and family not in ("BedrockConverse", "Ollama", "Cohere", ""):
        kwargs = kwargs | {"tool_choice": {"type": "none"} if family == "Anthropic" else "none"}
    return method(*args, **kwargs)


def _after_the_last_reply(messages: Sequence[ChatMessage]) -> int:
    replies = [place for place, each in enumerate(messages) if each.role == "assistant"]
    return replies[-1] + 1 if replies else 0


def _shortened(message: ChatMessage, shortening: Shortening) -> ChatMessage:
    if not is_tool_result(message):
        return message
    text = shortening.of(message.content or "")
    if text == (message.content or "") and shortening.most_bytes > 0:
        return message
    content = text or "(left out)"
    return ChatMessage(
        role=message.role, content=content, additional_kwargs=message.additional_kwargs
    )
