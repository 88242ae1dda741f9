"""Keeping an agent's messages valid: a provider rejects a tool call that has no answer."""

from collections.abc import Mapping, Sequence
from itertools import takewhile
from typing import Any

from langchain_core.messages import AIMessage, BaseMessage, ToolMessage

from .._providers.fields import part

ToolCall = Mapping[str, Any]


def answer(call: ToolCall, text: str, **fields: Any) -> ToolMessage:
    """The answer to a tool call that was not run, or not to its end."""
    return ToolMessage(text, name=call["name"], tool_call_id=call["id"], status="error", **fields)


def last_answers(messages: Sequence[Any]) -> list[ToolMessage]:
    """The tool messages at the end of a history."""
    return list(takewhile(lambda each: isinstance(each, ToolMessage), reversed(messages)))[::-1]


def open_calls(messages: Sequence[BaseMessage]) -> list[ToolCall]:
    """The tool calls at the end of a history that have no answer yet."""
    answers = last_answers(messages)
    asking = messages[-len(answers) - 1] if len(messages) > len(answers) else None
    answered = {each.tool_call_id for each in answers}
    calls = asking.tool_calls if isinstance(asking, AIMessage) else []
    return [call for call in calls if call["id"] not in answered]


def with_every_call_answered(messages: Sequence[BaseMessage]) -> list[BaseMessage]:
    """A paused agent that gets a new question, and is never resumed, has left calls open."""
    answered_somewhere = {each.tool_call_id for each in messages if isinstance(each, ToolMessage)}
    whole: list[BaseMessage] = []
    for message in messages:
        if not isinstance(message, ToolMessage):
            left = [call for call in open_calls(whole) if call["id"] not in answered_somewhere]
            whole += [answer(call, "This tool call was not run.") for call in left]
        whole.append(message)
    return whole


def calls_sent_to_the_tools(given: Any) -> list[ToolCall]:
    """From either form of the input of an agent's `tools` node."""
    calls = given if isinstance(given, list) else [part(given, "tool_call")]
    return [call for call in calls if part(call, "type") == "tool_call"]
