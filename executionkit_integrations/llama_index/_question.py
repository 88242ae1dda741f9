"""An agent's call of its model, as the core's rule for on_limit="answer" needs it."""

from collections.abc import Sequence
from typing import Any

from llama_index.core.agent.utils import messages_to_xml_format
from llama_index.core.agent.workflow import ReActAgent
from llama_index.core.llms import ChatMessage

from .._meter.question import ANSWERING, BEFORE_THE_PROMPT, Question, Shortening
from .._meter.request import Request
from .._meter.scope import Scope
from .._meter.wrapped import Wrapped
from ._request import family_of, is_tool_result, read_request

_REACT_FORM = " Reply in this form:\nThought: I can answer without using any more tools.\nAnswer: "


class _Question(Question):
    def result_in(self, message: Any) -> str | None:
        return (message.content or "") if is_tool_result(message) else None

    def with_text(self, result: Any, text: str) -> ChatMessage:
        return ChatMessage(text, role=result.role, additional_kwargs=result.additional_kwargs)

    def is_of_use(self, reply: Any) -> bool:
        message = reply.message
        has_calls = any(block.block_type == "tool_call" for block in message.blocks)
        return bool(message.content or has_calls or message.additional_kwargs.get("tool_calls"))


class AgentQuestion(_Question):
    """The agent's method is given perhaps its context, then the messages, and perhaps tools."""

    def __init__(self, scope: Scope, call: Wrapped, prompt: str) -> None:
        self._call, self.llm = call, call.instance.llm
        place = next(place for place, each in enumerate(call.args) if isinstance(each, list))
        self._before, self._after = call.args[:place], call.args[place + 1 :]
        tools = self._after[0] if self._after else ()
        self._tools = [tool.metadata.to_openai_tool(skip_length_check=True) for tool in tools]
        form = _REACT_FORM if isinstance(call.instance, ReActAgent) else ""
        super().__init__(scope, call.args[place], prompt + form)

    def request_with(self, messages: Sequence[Any]) -> Request:
        return read_request(self.scope, self.llm, "chat", [messages], {"tools": self._tools})

    def send(self, messages: Sequence[Any]) -> Any:
        return self._call.method(*self._before, messages, *self._after, **self._call.kwargs)

    def closing_messages(self) -> list[Any]:
        return [ChatMessage(BEFORE_THE_PROMPT, role="assistant"), ChatMessage(self.prompt)]


class FormatQuestion(_Question):
    """LlamaIndex gives the model the whole conversation again, to fill in an `output_cls`."""

    def __init__(
        self, scope: Scope, send: Any, messages: Sequence[Any], llm: Any, output_cls: type
    ) -> None:
        super().__init__(scope, messages, "")
        self._send, self._llm, self._output_cls = send, llm, output_cls

    def request_with(self, messages: Sequence[Any]) -> Request:
        as_xml = messages_to_xml_format(list(messages))
        return read_request(self.scope, self._llm, "chat", [as_xml], {"format": self._output_cls})

    def send(self, messages: Sequence[Any]) -> Any:
        return self._send(messages=messages, llm=self._llm, output_cls=self._output_cls)

    def closing_messages(self) -> list[Any]:
        return []

    def last_messages(self, shortening: Shortening) -> list[Any]:
        """At its shortest it has the question and the answer, without the work between them."""
        if not shortening.includes_older:
            return super().last_messages(shortening._replace(includes_older=True))
        *earlier, last = self.messages
        asked = [each for each in earlier if each.role in ("system", "user")]
        answer = (last.content or "").rpartition("\nAnswer: ")[2]  # ReAct's reasoning is before it.
        return [*asked, ChatMessage(answer, role=last.role)]


def forbid_tools(call: Wrapped) -> Any:
    """Surrounds the making of a request's options. Bedrock and Ollama cannot forbid tools."""
    question, family = ANSWERING.get(), family_of(call.instance)
    is_answering = isinstance(question, AgentQuestion) and question.llm is call.instance
    if is_answering and family not in ("BedrockConverse", "Ollama", "Cohere", ""):
        choice = {"type": "none"} if family == "Anthropic" else "none"
        call.kwargs = call.kwargs | {"tool_choice": choice}
    return call.proceed()
