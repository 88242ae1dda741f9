"""Moves a stopped agent's work into its memory, or else it would follow the next question."""

from collections.abc import Sequence
from typing import Any

from llama_index.core.agent.workflow import ReActAgent
from llama_index.core.llms import ChatMessage
from llama_index.core.memory import ChatMemoryBuffer

_NOT_RUN = "This tool call was not run."
_COPY = "budget_memory"


async def store_work(
    agent: Any, context: Any, memory: Any, outputs: Sequence[Any], last_words: str | None
) -> None:
    """`outputs` has the step's output, if it had one. Its tool calls will not be run."""
    if isinstance(agent, ReActAgent):
        key = agent.reasoning_key
        texts = [step.get_content() for step in await context.store.get(key, default=[])]
        text = "\n".join(filter(None, [*texts, last_words]))
        messages = [ChatMessage(role="assistant", content=text)] if text else []
    else:
        key = getattr(agent, "scratchpad_key", "scratchpad")
        messages = await context.store.get(key, default=[])
        for call in (call for output in outputs for call in output.tool_calls):
            answered = {"tool_call_id": call.tool_id}
            messages.append(ChatMessage(role="tool", content=_NOT_RUN, additional_kwargs=answered))
        if last_words:
            messages.append(ChatMessage(role="assistant", content=last_words))
    await memory.aput_messages(messages)
    await context.store.set(key, [])
    await keep_a_copy(context)


async def keep_a_copy(context: Any) -> None:
    """A context drops a memory that it cannot serialize, when it is saved or used for another run.

    With some releases of pydantic, that is so even of the default one.
    """
    if memory := await context.store.get("memory", default=None):
        limit = getattr(memory, "token_limit", None)
        await context.store.set(_COPY, {"messages": await memory.aget_all(), "token_limit": limit})


async def restore(context: Any, given: object = None) -> None:
    """`given` is the memory that the user has passed to this run, if any."""
    if copy := await context.store.get(_COPY, default=None):
        await context.store.set(_COPY, None)
        if not (given or await context.store.get("memory", default=None)):
            memory = ChatMemoryBuffer.from_defaults(
                copy["messages"], token_limit=copy["token_limit"]
            )
            await context.store.set("memory", memory)
