"""Moves a stopped agent's work into its memory, or else it would follow the next question."""

from typing import Any

from llama_index.core.agent.workflow import FunctionAgent, ReActAgent
from llama_index.core.llms import ChatMessage, ChatResponse
from llama_index.core.memory import ChatMemoryBuffer

_NOT_RUN = "This tool call was not run."
_COPY = "budget_memory"


async def store_work(agent: Any, context: Any, memory: Any, last_words: str | None) -> None:
    """The tool calls of the agent's last reply, if it has no results yet, will not be run."""
    if isinstance(agent, ReActAgent):
        key = agent.reasoning_key
        texts = [step.get_content() for step in await context.store.get(key, default=[])]
        text = "\n".join(filter(None, [*texts, last_words]))
        messages = [ChatMessage(role="assistant", content=text)] if text else []
    else:
        key = getattr(agent, "scratchpad_key", "scratchpad")
        messages = await context.store.get(key, default=[])
        for call in _open_calls(agent, messages):
            answered = {"tool_call_id": call.tool_id}
            messages.append(ChatMessage(role="tool", content=_NOT_RUN, additional_kwargs=answered))
        if last_words:
            messages.append(ChatMessage(role="assistant", content=last_words))
    await memory.aput_messages(messages)
    await context.store.set(key, [])


def _open_calls(agent: Any, messages: list[ChatMessage]) -> list[Any]:
    if not (isinstance(agent, FunctionAgent) and messages and messages[-1].role == "assistant"):
        return []
    llm: Any = agent.llm
    reply = ChatResponse(message=messages[-1])
    return list(llm.get_tool_calls_from_response(reply, error_on_no_tool_call=False))


async def keep_a_copy(context: Any) -> None:
    """A context drops a memory that it cannot serialize, when it is saved or used for another run.

    With some releases of pydantic, that is so even of the default one.
    """
    if memory := await context.store.get("memory", default=None):
        limit = getattr(memory, "token_limit", None)
        await context.store.set(_COPY, {"messages": await memory.aget_all(), "token_limit": limit})


async def restore(context: Any, given: object = None) -> bool:
    """Returns whether there was a copy. `given` is the memory that the user passed, if any."""
    if copy := await context.store.get(_COPY, default=None):
        await context.store.set(_COPY, None)
        if not (given or await context.store.get("memory", default=None)):
            memory = ChatMemoryBuffer.from_defaults(
                copy["messages"], token_limit=copy["token_limit"]
            )
            await context.store.set("memory", memory)
    return bool(copy)
