"""The run of an agent that has `BudgetMiddleware`: what it does with each refusal."""

from abc import ABC
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import partial
from typing import Any
from uuid import uuid4

from langchain_core.messages import AIMessage, ToolMessage
from langchain_core.runnables import ensure_config

from .._meter.agent import AGENT, MARK, SIZE, AgentRun, Ending, figures_of, running_a_tool
from .._meter.answer import Answer
from .._meter.following import Follower
from .._meter.threads import setting
from .._meter.wrapped import result_of
from .._tracker.waits import Work, run_async, run_sync
from .._values.errors import BudgetError, BudgetExceededError
from . import _history
from ._events import ListeningBlock
from ._question import ModelQuestion
from ._scope import BLOCK, scope_of

_Send = Callable[..., Any]  # In an async agent it returns an awaitable.


class Budgeted(ABC):
    """What a run needs of `BudgetMiddleware`, which itself cannot be imported without LangGraph."""

    _handler: Any
    _ending: Ending


class GraphRun(AgentRun, Follower):
    """As `with handler:`, but what the agent's other middleware swallows stays swallowed.

    Args:
        is_guarded: Whether each of the graph's nodes goes through `run_node`.
    """

    def __init__(self, middleware: Budgeted, is_guarded: bool = True) -> None:
        super().__init__(middleware._ending, BLOCK)
        self.middleware = middleware
        self._is_guarded = is_guarded
        self._answer = Answer() if self.on_limit == "answer" else None
        self._question: ModelQuestion | None = None  # That of its last step, under "answer".
        # A refusal that takes effect later: a tool's, once the tool's answer is in the checkpoint.
        self._refusal: BudgetError | None = None
        self._block = ListeningBlock(middleware._handler, BLOCK.get())

    # It follows the graph's stream of steps.

    def resume(self) -> ExitStack:
        stack = ExitStack()
        stack.enter_context(setting(BLOCK, self._block))
        stack.enter_context(setting(AGENT, self))
        return stack

    def pause(self, token: ExitStack) -> None:
        token.close()

    def close(self) -> None:
        super().close()
        self._block.close()
        if self._answer:
            run_sync(self._answer.release())

    def broke(self, error: BaseException) -> None:
        self.close()

    def ended(self) -> None:
        self.close()
        self._raise_earlier_refusal()

    async def abroke(self, error: BaseException) -> None:
        try:
            if self._answer:
                await run_async(self._answer.release())
        finally:
            self.close()

    async def aended(self) -> None:
        if self._answer:
            await run_async(self._answer.release())
        self.ended()

    # The hooks.

    def ask_model(self, request: Any, send: _Send) -> Work[Any]:
        request = request.override(messages=_history.with_every_call_answered(request.messages))
        try:
            if self._answer is None:
                return (yield from result_of(partial(send, request)))
            self._question = ModelQuestion(request, send, self.prompt)
            response = yield from self._answer.ask(self._question)
            return self._marked(self._answer, response)
        except BudgetExceededError as error:
            # Middleware around ours may fall back on a free model. If not, `run_node` stops it.
            has_free_model = self.middleware._handler._meter.prices.has_free_model
            if self.on_limit == "raise" or (has_free_model and self._is_guarded):
                raise
            self._pause_if_asked(error)
            return self._last_message(error)

    def call_tool(self, request: Any, send: _Send) -> Work[Any]:
        with running_a_tool() as tool:
            try:
                if self._answer and not self._question:  # The run has been resumed at its tools.
                    size, scope = _saved_size(request.state["messages"]), scope_of({}, request.tool)
                    if size and scope:
                        yield from self._answer.keep_again(size, scope)
                return (yield from result_of(partial(send, request)))
            except BudgetError as error:
                answer = self._tool_refused(request.tool_call, error)
                answer.content = tool.with_work(answer.text)
        if (self._refusal or self._answer) and getattr(request.tool, "return_direct", False):
            from langgraph.types import Command

            # The agent would end after this tool, with no answer and no way to resume.
            return Command(update={"messages": [answer]}, goto="model")
        return answer

    def run_node(self, node: str, state: Any, work: _Send) -> Work[Any]:
        """Other middleware, such as summarization, calls models outside of our two hooks."""
        self.last_refusal = None
        try:
            if node != "tools":
                self._raise_earlier_refusal()
            update = yield from result_of(work)
            # Older releases of langchain put a failed summary's error in place of the history.
            if self.last_refusal and node.startswith("SummarizationMiddleware."):
                raise self.last_refusal
            return update
        except BudgetError as error:
            if node == "model" and self._answer and self._question and self.ends_at(error):
                # Middleware around ours was refused, as deepagents' summary may be.
                with suppress(BudgetExceededError):
                    question = self._question.asked_again(state)
                    response = yield from self._answer.give(question, error)
                    return _update_of(self._marked(self._answer, response))
            return self._stop_node(node, state, error)

    def after_model(self, state: Any) -> Work[dict[str, Any] | None]:
        """Pause once before the tools, and not once in each of them."""
        handler = self.middleware._handler
        may_pause = self.on_limit == "interrupt" and not handler._meter.is_observer
        if may_pause and _history.open_calls(state["messages"]):
            try:
                yield from handler._meter_for(ensure_config()).checking("The next tool")
            except BudgetError as error:
                # Any other kind is met again by each tool, which is answered before it is raised.
                self._pause_if_asked(error)
        # An agent with a response format would otherwise ask its model again, for ever.
        return {"jump_to": "end"} if _has_stopped(state) else None

    # Stopping.

    def _pause_if_asked(self, error: BudgetError) -> None:
        """A resumed step runs from its start, so an error here is a new one."""
        if self.pauses_at(error):
            from langgraph.types import interrupt

            payload = {"reason": self.stop_with(error), **figures_of(error)}
            while True:
                interrupt(payload)  # It first gives back the answers to this step's earlier pauses.

    def _raise_earlier_refusal(self) -> None:
        refusal, self._refusal = self._refusal, None
        if refusal:
            raise refusal

    def _marked(self, answer: Answer, response: Any) -> Any:
        """If this is the run's answer, mark it, and end the agent whatever the model did."""
        reply, error = response.result[0], answer.stopped_by
        if error is None:
            if reply.tool_calls:
                reply.response_metadata = {**reply.response_metadata, SIZE: answer.size}
            return response
        has_format = response.structured_response is not None
        answers = self._tools_refused(response.result, error)
        if answers or not (has_format or (reply.text and not reply.tool_calls)):
            return replace(response, result=[*response.result, *answers, self._last_message(error)])
        self.take_over_refusals()
        for message in response.result:
            message.response_metadata = {**message.response_metadata, MARK: figures_of(error)}
        return response

    def _stop_node(self, node: str, state: Any, error: BudgetError) -> Any:
        """What a refused node leaves in the agent's state. It may raise or pause instead."""
        self._pause_if_asked(error)
        if node == "tools" and (calls := _history.calls_sent_to_the_tools(state)):
            return {"messages": [self._tool_refused(call, error) for call in calls]}
        if not self.ends_at(error):
            raise error
        self.take_over_refusals()
        if node.endswith((".before_agent", ".before_model")):
            # Such a node may have no way to the end but through the model, which may still answer.
            self._refusal = None if self._answer else error
            return None
        if node != "model" and _has_stopped(state):
            return None
        answers = self._tools_refused(state["messages"], error)
        if node != "model" and self._answer:
            return {"messages": answers}  # It has given its answer, or it goes on to give one.
        return {"messages": [*answers, self._last_message(error)]}

    def _tools_refused(self, messages: Any, error: BudgetError) -> list[ToolMessage]:
        return [self._tool_refused(call, error) for call in _history.open_calls(messages)]

    def _tool_refused(self, call: _history.ToolCall, error: BudgetError) -> ToolMessage:
        self._pause_if_asked(error)
        if self.ends_at(error):
            metadata = {MARK: figures_of(error)}
            return _history.answer(call, self.stop_with(error), response_metadata=metadata)
        self.take_over_refusals()
        self._refusal = error
        return _history.answer(call, str(error))

    def _last_message(self, error: BudgetExceededError) -> AIMessage:
        metadata = {MARK: figures_of(error)}
        return AIMessage(self.last_words(error), id=str(uuid4()), response_metadata=metadata)


def _has_stopped(state: Any) -> bool:
    last = state["messages"][-1]
    return isinstance(last, AIMessage) and MARK in last.response_metadata


def _saved_size(messages: Any) -> Any:
    replies = (each for each in reversed(messages) if isinstance(each, AIMessage))
    return next((each.response_metadata.get(SIZE) for each in replies), None)


def _update_of(response: Any) -> dict[str, Any]:
    """What the model's node returns for an answer."""
    update = {"messages": response.result, "structured_response": response.structured_response}
    return {name: value for name, value in update.items() if value is not None}
