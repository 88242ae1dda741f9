"""The wraps of LlamaIndex's agents, which stop them at the cap as the handler's `on_limit` says."""

from collections.abc import Sequence
from dataclasses import replace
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
from .._meter.block import handlers_of
from .._meter.meter import Meter
from .._meter.run import Run
from .._meter.threads import setting
from .._meter.wrapped import Wrapped
from .._tracker.waits import run_async, run_sync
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
        super().__init__(ending, BLOCK)
        self.workflow = workflow
        self.attached = attached
        # They keep nothing back except under "answer".
        self.answer = Answer()
        self.formatting = Answer()  # With an `output_cls`, one more call follows.
        self.is_paused = False  # Whether a tool waits for the user, who may never come back.
        self._running_tools = 0

    def meters(self) -> Sequence[Meter]:
        scope = scope_of(self.attached)
        return scope.meters if scope else ()

    async def call_tool(self, context: Any, call: Wrapped) -> Any:
        """A paused run keeps nothing back, and goes on with its tools."""
        self._running_tools += 1
        try:
            size = self.on_limit == "answer" and await context.store.get(SIZE, default=None)
            if size and (scope := scope_of(self.attached)):
                await run_async(self.answer.keep_again(size, scope))
            return await call.proceed()
        except Exception:  # LlamaIndex lets only the one that waits for an event leave a tool.
            self.is_paused = True
            raise
        finally:
            self._running_tools -= 1
            if self.is_paused and not self._running_tools:
                await self.release()

    async def release(self) -> None:
        await run_async(self.answer.release())
        await run_async(self.formatting.release())

    def close(self) -> None:
        super().close()
        run_sync(self.answer.release())
        run_sync(self.formatting.release())


class _Step(Run):
    def end(self, result: Any) -> None:
        super().end(None)  # The error at the cap keeps the model's reply as its `response`.


def run(call: Wrapped) -> Any:
    attached = [each for agent in _agents_of(call.instance) for each in attached_to(agent.llm)]
    handlers: list[Any] = [*handlers_of(BLOCK.get()), *attached]
    endings = [each._ending for each in handlers if not each._meter.is_observer]
    if not endings:
        return call.proceed()
    ending = next((each for each in reversed(endings) if each.on_limit != "raise"), Ending())
    if ending.on_limit == "interrupt" and current_tool():
        ending = replace(ending, on_limit="raise")  # Nobody reads its events, so its parent pauses.
    agent_run = WorkflowRun(ending, call.instance, attached)
    with setting(AGENT, agent_run):
        running = call.proceed()
    running._result_task.add_done_callback(lambda _: agent_run.close())
    return running


async def start(call: Wrapped) -> None:
    context, event = call.argument(0, "ctx"), call.argument(1, "ev")
    was_stopped = await _memory.restore(context, event.get("memory", default=None))
    await call.proceed()
    if was_stopped:  # If it was paused and never resumed, its work is half done.
        await _pauses.abandon(context)
        for agent in _agents_of(call.instance):
            await _memory.store_work(agent, context, await context.store.get("memory"), None)


async def step(call: Wrapped) -> Any:
    """Surrounds each step of the workflow that can pause."""
    run, context, event = _run_here(), call.argument(0, "ctx"), call.argument(1, "ev")
    with setting(_pauses.EVENT, event):
        if not await _pauses.resume(context):
            return None
        if run and run.on_limit == "interrupt" and _leads_to_spending(call.instance, event):
            try:
                for meter in run.meters():  # Pause once, and not once in each tool.
                    await meter.acheck("The next step")
            except BudgetExceededError as error:
                await _pauses.pause_if_asked(run, context, error)
        result = await call.proceed()
    if isinstance(event, AgentOutput) and MARK in event.response.additional_kwargs:
        await _memory.keep_a_copy(context)
    if run and isinstance(result, StopEvent):
        await run.release()
    return result


async def take_step(call: Wrapped) -> Any:
    run = _run_here()
    if run is None:
        return await call.proceed()
    context, scope = call.argument(0, "ctx"), scope_of(run.attached)
    try:
        if scope and run.on_limit == "raise":
            # The call that reaches the cap raises, but only once the agent has noted its reply.
            with setting(AGENT, run.outer):
                return await _Step(scope).acall(call.proceed)
        output = await call.proceed()
    except BudgetError as error:
        await _pauses.pause_if_asked(run, context, error)
        return await _stop(run, call, error)
    if stopped_by := run.answer.stopped_by:
        if output.tool_calls or output.retry_messages or not output.response.content:
            return await _stop(run, call, stopped_by)
        run.take_over_refusals()
        output.response = _marked(output.response, stopped_by)
    elif run.on_limit == "answer":
        run.is_paused = False
        await context.store.set(SIZE, run.answer.size)
    return output


async def ask(call: Wrapped) -> Any:
    """Surrounds an agent's call of its model, streamed or not."""
    run, agent = _run_here(), call.instance
    scope = scope_of(attached_to(agent.llm)) if run and run.on_limit == "answer" else None
    if not (run and scope):
        return await call.proceed()
    question = AgentQuestion(scope, call, run.prompt)
    if output_cls := run.workflow.output_cls or agent.output_cls:
        formatting = FormatQuestion(scope, None, question.messages, agent.llm, output_cls)
        await run_async(run.formatting.keep_for_a_sequel(formatting))
    return await run_async(run.answer.ask(question))


async def format_answer(call: Wrapped) -> Any:
    run, scope = _run_here(), scope_of(attached_to(call.kwargs.get("llm")))
    if not (run and scope and run.on_limit in ("end", "answer")):
        return await call.proceed()
    try:
        if run.on_limit == "end":
            return await call.proceed()
        await run_async(run.answer.release())
        refusal = run.answer.stopped_by or BudgetExceededError()
        question = FormatQuestion(scope, call.method, **call.kwargs)
        return await run_async(run.formatting.give(question, refusal))
    finally:
        run.take_over_refusals()  # LlamaIndex makes a warning of one, and returns the text.


async def call_tool(call: Wrapped) -> Any:
    run = _run_here()
    if run is None:
        return await call.proceed()
    context, tool = call.argument(0, "ctx"), call.argument(1, "tool").metadata
    with running_a_tool() as work:
        try:
            for meter in run.meters() if run.on_limit != "raise" else ():
                await meter.acheck(f"The tool {tool.get_name()!r}")
            output = await run.call_tool(context, call)
            error = output.exception if output.is_error else None
        except BudgetError as refusal:
            error = refusal
    if not isinstance(error, BudgetError):
        if tool.return_direct and run.on_limit == "raise" and await _is_at_its_limit(run):
            output.is_error = True  # The agent then keeps it, and is refused at its next step.
        return output
    await _pauses.pause_if_asked(run, context, error)
    if run.ends_at(error):
        run.take_over_refusals()
    text = work.with_work(NOT_FINISHED)
    return ToolOutput(
        content=text,
        tool_name=tool.get_name(),
        raw_input=call.argument(2, "tool_input"),
        raw_output=text,
        is_error=True,
        exception=error,
    )


def _agents_of(workflow: Any) -> list[Any]:
    return list(workflow.agents.values()) if "agents" in vars(workflow) else [workflow]


def _run_here() -> WorkflowRun | None:
    agent = current_agent()
    return agent if isinstance(agent, WorkflowRun) else None


def _leads_to_spending(workflow: Any, event: Any) -> bool:
    """Whether it is a reply that is followed by tools, or by the filling in of an `output_cls`."""
    if not isinstance(event, AgentOutput):
        return False
    agent = vars(workflow).get("agents", {}).get(event.current_agent_name, workflow)
    return bool(event.tool_calls or workflow.output_cls or agent.output_cls)


async def _is_at_its_limit(run: WorkflowRun) -> bool:
    """Whether a cap has been reached at which even an agent that is about to finish raises."""
    try:
        for meter in run.meters():
            if meter.stop == "at_limit":
                await meter.acheck("The agent's result")
    except BudgetError as error:
        return isinstance(error, BudgetExceededError)
    return False


async def _stop(run: WorkflowRun, step: Wrapped, error: BudgetError) -> AgentOutput:
    """Put the work so far in the memory, and then end the agent or raise."""
    agent, context, memory = step.instance, step.argument(0, "ctx"), step.argument(3, "memory")
    if not run.ends_at(error):
        await _memory.store_work(agent, context, memory, None)
        await _memory.keep_a_copy(context)
        await context.store.set("current_tool_calls", [])
        raise error
    text = run.last_words(error)
    await _memory.store_work(agent, context, memory, text)
    if agent.streaming:
        streamed = AgentStream(delta=text, response=text, current_agent_name=agent.name)
        context.write_event_to_stream(streamed)
    response = _marked(ChatMessage(text, role="assistant"), error)
    return AgentOutput(response=response, current_agent_name=agent.name)


def _marked(message: ChatMessage, error: BudgetExceededError) -> ChatMessage:
    """A copy, as some classes would send the mark to their provider with the memory."""
    marked = {**message.additional_kwargs, MARK: figures_of(error)}
    return message.model_copy(update={"additional_kwargs": marked})
