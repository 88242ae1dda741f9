"""The wraps of LlamaIndex's agents, which stop them at the cap as the handler's `on_limit` says."""

from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import asynccontextmanager
from dataclasses import replace
from functools import partial
from typing import Any

from llama_index.core.agent.workflow import AgentOutput, AgentStream
from llama_index.core.llms import ChatMessage
from llama_index.core.tools import ToolOutput
from llama_index.core.workflow import StopEvent

from .._meter.agent import (
    AGENT,
    MARK,
    SIZE,
    AgentRun,
    Ending,
    current_agent,
    current_tool,
    figures_of,
    running_a_tool,
)
from .._meter.answer import Answer
from .._meter.block import forget_refusals
from .._meter.patching import argument
from .._meter.question import answer_of
from .._meter.run import Run
from .._meter.threads import setting
from .._values.errors import BudgetError, BudgetExceededError
from . import _memory, _pauses
from ._attached import attached_to
from ._question import AgentQuestion, FormatQuestion
from ._request import NOT_FINISHED
from ._scope import scope_of
from ._spans import BLOCK


class WorkflowRun(AgentRun):
    """One `run` of an agent or an `AgentWorkflow`, with all its hand-offs."""

    def __init__(self, ending: Ending, workflow: Any, attached: Sequence[Any]) -> None:
        super().__init__(ending)
        self.workflow = workflow
        self.attached = attached
        self.answer = Answer() if ending.on_limit == "answer" else None
        self.formatting = Answer()  # With an `output_cls`, one more call follows the answer.
        self.is_paused = False  # Whether a tool waits for the user, who may never come back.
        self._running_tools = 0

    @asynccontextmanager
    async def keeping_its_answer(self, context: Any) -> AsyncIterator[None]:
        """Surrounds a tool. A paused run keeps nothing back, and goes on with its tools."""
        self._running_tools += 1
        try:
            size = await context.store.get(SIZE, default=None) if self.answer else None
            if self.answer and size and (scope := scope_of(self.attached)):
                await self.answer.akeep_if_none(answer_of(*size), scope)
            yield
        except Exception:  # LlamaIndex lets only the one that waits for an event leave a tool.
            self.is_paused = True
            raise
        finally:
            self._running_tools -= 1
            if self.is_paused and not self._running_tools:
                await self.release()

    async def release(self) -> None:
        """`close` would do so too, but would block the event loop while a store answers."""
        for answer in filter(None, (self.answer, self.formatting)):
            await answer.arelease()

    def close(self) -> None:
        super().close()
        for answer in filter(None, (self.answer, self.formatting)):
            answer.release()


def run(method: Any, workflow: Any, args: Any, kwargs: Any) -> Any:
    attached = [each for agent in _agents_of(workflow) for each in attached_to(agent.llm)]
    handlers: list[Any] = [*(BLOCK.get().handlers() if BLOCK.get() else ()), *attached]
    endings = [each._ending for each in handlers if not each._meter.is_observer]
    if not endings:
        return method(*args, **kwargs)
    ending = next((each for each in reversed(endings) if each.on_limit != "raise"), Ending())
    if ending.on_limit == "interrupt" and current_tool():
        ending = replace(ending, on_limit="raise")  # Nobody reads its events, so its parent pauses.
    agent_run = WorkflowRun(ending, workflow, attached)
    with setting(AGENT, agent_run):
        running = method(*args, **kwargs)
    running._result_task.add_done_callback(lambda _: agent_run.close())
    return running


async def start(method: Any, workflow: Any, args: Any, kwargs: Any) -> None:
    context, event = argument(args, kwargs, 0, "ctx"), argument(args, kwargs, 1, "ev")
    was_stopped = await _memory.restore(context, event.get("memory", default=None))
    await method(*args, **kwargs)
    if was_stopped:  # If it was paused and never resumed, its work is half done.
        await _pauses.abandon(context)
        for agent in _agents_of(workflow):
            await _memory.store_work(agent, context, await context.store.get("memory"), None)


async def step(method: Any, workflow: Any, args: Any, kwargs: Any) -> Any:
    """Surrounds each step of the workflow that can pause."""
    context, event = argument(args, kwargs, 0, "ctx"), argument(args, kwargs, 1, "ev")
    with setting(_pauses.EVENT, event):
        if not await _pauses.resume(context):
            return None
        run = _run_here()
        if run and run.ending.on_limit == "interrupt" and _leads_to_spending(workflow, event):
            try:
                await _check_before_a_tool(run, "The next step")  # Once, and not once in each tool.
            except BudgetExceededError as error:
                await _pauses.pause(context, run.ending.text(error), error)
        result = await method(*args, **kwargs)
        if isinstance(event, AgentOutput) and MARK in event.response.additional_kwargs:
            await _memory.keep_a_copy(context)
        if run and isinstance(result, StopEvent):
            await run.release()
        return result


def _leads_to_spending(workflow: Any, event: Any) -> bool:
    """Whether it is a reply that is followed by tools, or by the filling in of an `output_cls`."""
    if not isinstance(event, AgentOutput):
        return False
    agent = vars(workflow).get("agents", {}).get(event.current_agent_name, workflow)
    return bool(event.tool_calls or workflow.output_cls or agent.output_cls)


async def take_step(method: Any, agent: Any, args: Any, kwargs: Any) -> Any:
    run = _run_here()
    if run is None:
        return await method(*args, **kwargs)
    context, memory = argument(args, kwargs, 0, "ctx"), argument(args, kwargs, 3, "memory")
    outputs = []

    async def take() -> None:
        outputs.append(await method(*args, **kwargs))

    try:
        scope = scope_of(run.attached)
        if scope and run.ending.on_limit == "raise":
            # The call that reaches the cap raises, but only once the agent has noted its reply.
            with setting(AGENT, run.outer):
                await Run(scope).acall(take)
        else:
            await take()
    except BudgetError as error:
        if run.ending.pauses_at(error):
            await _pauses.pause(context, run.ending.text(error), error)
        return await _stop(run, agent, context, memory, error)
    [output] = outputs
    if run.answer is None:
        return output
    stopped_by = run.answer.stopped_by
    if stopped_by is None:
        run.is_paused = False
        await context.store.set(SIZE, run.answer.size)
        return output
    if output.tool_calls or output.retry_messages or not output.response.content:
        return await _stop(run, agent, context, memory, stopped_by)
    forget_refusals(BLOCK.get())
    output.response = _marked(output.response, stopped_by)
    return output


async def ask(method: Any, agent: Any, args: Any, kwargs: Any) -> Any:
    """Surrounds an agent's call of its model, streamed or not."""
    run = _run_here()
    scope = scope_of(attached_to(agent.llm))
    if not (run and run.answer and scope):
        return await method(*args, **kwargs)
    question = AgentQuestion(scope, agent, partial(method, **kwargs), args, run.ending.prompt)
    output_cls = run.workflow.output_cls or agent.output_cls
    if output_cls:
        await run.formatting.akeep_if_none(question.formatting(output_cls), scope)
    return await run.answer.aask(question)


async def format_answer(function: Any, _: None, args: Any, kwargs: Any) -> Any:
    """LlamaIndex gives the model the whole conversation again, to fill in an `output_cls`."""
    run = _run_here()
    scope = scope_of(attached_to(kwargs.get("llm")))
    if not (run and scope and run.ending.on_limit in ("end", "answer")):
        return await function(*args, **kwargs)
    try:
        if run.answer is None:
            return await function(*args, **kwargs)
        await run.answer.arelease()
        refusal = run.answer.stopped_by or BudgetExceededError()
        return await run.formatting.agive(FormatQuestion(scope, function, **kwargs), refusal)
    finally:
        forget_refusals(BLOCK.get())  # LlamaIndex makes a warning of one, and returns the text.


async def call_tool(method: Any, workflow: Any, args: Any, kwargs: Any) -> Any:
    run = _run_here()
    if run is None:
        return await method(*args, **kwargs)
    context, tool, given = (argument(args, kwargs, *each) for each in enumerate(_TOOL_ARGUMENTS))
    name = tool.metadata.get_name()
    with running_a_tool() as work:
        try:
            await _check_before_a_tool(run, f"The tool {name!r}")
            async with run.keeping_its_answer(context):
                output = await method(*args, **kwargs)
            error = output.exception if output.is_error else None
        except BudgetError as refusal:
            error = refusal
    if not isinstance(error, BudgetError):
        if tool.metadata.return_direct and await _must_raise(run):
            output.is_error = True  # The agent then keeps it, and is refused at its next step.
        return output
    if run.ending.pauses_at(error):
        await _pauses.pause(context, run.ending.text(error), error)
    if run.ending.ends_at(error):
        forget_refusals(BLOCK.get())
    text = work.with_work(NOT_FINISHED)
    return ToolOutput(
        content=text,
        tool_name=name,
        raw_input=given,
        raw_output=text,
        is_error=True,
        exception=error,
    )


_TOOL_ARGUMENTS = ("ctx", "tool", "tool_input")


def _agents_of(workflow: Any) -> Iterator[Any]:
    yield from workflow.agents.values() if "agents" in vars(workflow) else [workflow]


def _run_here() -> WorkflowRun | None:
    agent = current_agent()
    return agent if isinstance(agent, WorkflowRun) else None


async def _check_before_a_tool(run: WorkflowRun, subject: str) -> None:
    scope = scope_of(run.attached)
    if scope and run.ending.on_limit != "raise":
        for meter in scope.meters:
            await meter.acheck(subject)


async def _must_raise(run: WorkflowRun) -> bool:
    """Whether a cap has been reached at which even an agent that is about to finish raises."""
    scope = scope_of(run.attached) if run.ending.on_limit == "raise" else None
    try:
        for meter in scope.meters if scope else ():
            if meter.stop == "at_limit":
                await meter.acheck("The agent's result")
    except BudgetError as error:
        return isinstance(error, BudgetExceededError)
    return False


async def _stop(run: WorkflowRun, agent: Any, context: Any, memory: Any, error: BudgetError) -> Any:
    """Put the work so far in the memory, and then end the agent or raise."""
    if not run.ending.ends_at(error):
        await _memory.store_work(agent, context, memory, None)
        await _memory.keep_a_copy(context)
        await context.store.set("current_tool_calls", [])
        raise error
    forget_refusals(BLOCK.get())
    text, tool = run.ending.text(error), current_tool()
    text = tool.with_work(text) if tool else text  # A sub-agent's text is all that its parent gets.
    await _memory.store_work(agent, context, memory, text)
    if agent.streaming:
        context.write_event_to_stream(
            AgentStream(delta=text, response=text, current_agent_name=agent.name)
        )
    response = _marked(ChatMessage(role="assistant", content=text), error)
    return AgentOutput(response=response, current_agent_name=agent.name)


def _marked(message: ChatMessage, error: BudgetExceededError) -> ChatMessage:
    """A copy, as some classes would send the mark to their provider with the memory."""
    marked = {**message.additional_kwargs, MARK: figures_of(error)}
    return message.model_copy(update={"additional_kwargs": marked})
