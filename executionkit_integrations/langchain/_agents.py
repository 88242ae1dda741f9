"""The run of an agent that has `BudgetMiddleware`, and a guard around each of its nodes.

Other middleware, such as summarization, calls models outside of ours, even in nodes of its own.
When a refusal is about to leave any node, our middleware says what it does.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any

import wrapt

from .._meter.agent import AGENT, AgentRun, Ending, current_agent
from .._meter.answer import Answer
from .._meter.following import AsyncFollowed, Follower, follow
from .._meter.threads import setting
from .._providers.fields import part
from .._values.errors import BudgetError, BudgetExceededError
from ._events import ListeningBlock
from ._question import ModelQuestion
from ._scope import BLOCK


class Stopper(ABC):
    """The part of `BudgetMiddleware` that the guards call. It needs no LangGraph to import."""

    _handler: Any
    _ending: Ending

    @abstractmethod
    def _stop_node(self, node: str, state: Any, error: BudgetError) -> Any:
        """What a refused node leaves in the agent's state. It may raise or pause instead."""

    @abstractmethod
    def _answered(self, run: "GraphRun", response: Any) -> Any: ...


class GraphRun(AgentRun, Follower):
    """As `with handler:`, but what the agent's other middleware swallows stays swallowed."""

    def __init__(self, middleware: Stopper) -> None:
        super().__init__(middleware._ending)
        self.answer = Answer() if self.ending.on_limit == "answer" else None
        self.middleware = middleware
        self.question: ModelQuestion | None = None  # That of its last step, under "answer".
        # A refusal that takes effect later: a tool's, once the tool's answer is in the checkpoint.
        self.refusal: BudgetError | None = None
        self._block = ListeningBlock(middleware._handler, BLOCK.get())

    @contextmanager
    def in_force(self) -> Iterator[None]:
        with setting(BLOCK, self._block), setting(AGENT, self):
            yield

    def resume(self) -> ExitStack:
        stack = ExitStack()
        stack.enter_context(self.in_force())
        return stack

    def pause(self, token: ExitStack) -> None:
        token.close()

    def close(self) -> None:
        super().close()
        self._block.close()
        if self.answer:
            self.answer.release()

    def broke(self, error: BaseException) -> None:
        self.close()

    def ended(self) -> None:
        self.close()
        if refusal := self.take_refusal():
            raise refusal

    async def abroke(self, error: BaseException) -> None:
        try:
            if self.answer:
                await self.answer.arelease()
        finally:
            self.close()

    async def aended(self) -> None:
        if self.answer:
            await self.answer.arelease()
        self.ended()

    def take_refusal(self) -> BudgetError | None:
        refusal, self.refusal = self.refusal, None
        return refusal


def run_of(middleware: Stopper) -> GraphRun | None:
    agent = current_agent()
    return agent if isinstance(agent, GraphRun) and agent.middleware is middleware else None


def stream(method: Any, graph: Any, args: Any, kwargs: Any) -> Any:
    middleware = _guarded_by(graph)
    steps = method(*args, **kwargs)

    def from_the_first_read(middleware: Stopper) -> Iterator[Any]:
        yield from follow(steps, GraphRun(middleware))

    return from_the_first_read(middleware) if middleware else steps


def astream(method: Any, graph: Any, args: Any, kwargs: Any) -> Any:
    middleware = _guarded_by(graph)
    steps = method(*args, **kwargs)

    async def at_the_first_read() -> Any:
        assert middleware
        return AsyncFollowed(steps, GraphRun(middleware))

    return AsyncFollowed(None, Follower(), at_the_first_read) if middleware else steps


def _guarded_by(graph: Any) -> Stopper | None:
    """A graph's middleware of ours, if it has one. Its nodes are then given their guards."""
    nodes = {name: part(node, "bound") for name, node in (part(graph, "nodes") or {}).items()}
    # Each hook of a middleware, such as `after_model`, is the function of a node.
    owners = (part(part(node, "func"), "__self__") for node in nodes.values())
    middleware = next((owner for owner in owners if isinstance(owner, Stopper)), None)
    for name, node in nodes.items() if middleware else ():
        for field, guard in (("func", _guard), ("afunc", _aguard)):
            function = part(node, field)
            if function and not isinstance(function, _Guarded):
                setattr(node, field, _Guarded(function, partial(guard, name)))
    return middleware


class _Guarded(wrapt.FunctionWrapper):  # type: ignore[type-arg]
    pass


def _guard(node: str, function: Any, _: object, args: Any, kwargs: Any) -> Any:
    run = current_agent()
    if not isinstance(run, GraphRun):
        return function(*args, **kwargs)
    try:
        _raise_earlier_refusal(run, node)
        return _unless_refused(run, node, function(*args, **kwargs))
    except BudgetError as error:
        if answer := _answer_still_owed(run, node, args[0], error, Answer.give):
            with suppress(BudgetExceededError):
                return _update(run, answer())
        return run.middleware._stop_node(node, args[0], error)


async def _aguard(node: str, function: Any, _: object, args: Any, kwargs: Any) -> Any:
    run = current_agent()
    if not isinstance(run, GraphRun):
        return await function(*args, **kwargs)
    try:
        _raise_earlier_refusal(run, node)
        return _unless_refused(run, node, await function(*args, **kwargs))
    except BudgetError as error:
        if answer := _answer_still_owed(run, node, args[0], error, Answer.agive):
            with suppress(BudgetExceededError):
                return _update(run, await answer())
        return run.middleware._stop_node(node, args[0], error)


def _answer_still_owed(
    run: GraphRun, node: str, state: Any, error: BudgetError, give: Callable[..., Any]
) -> Callable[[], Any] | None:
    """If middleware around ours is refused, as deepagents' summary may be, ours is never asked."""
    if node != "model" or not (run.question and run.ending.ends_at(error)):
        return None
    return partial(give, run.answer, run.question.asked_again(state), error)


def _update(run: GraphRun, response: Any) -> dict[str, Any]:
    """What the model's node returns for an answer."""
    response = run.middleware._answered(run, response)
    update = {"messages": response.result, "structured_response": response.structured_response}
    return {name: value for name, value in update.items() if value is not None}


def _raise_earlier_refusal(run: GraphRun, node: str) -> None:
    run.last_refusal = None
    if node != "tools" and (refusal := run.take_refusal()):
        raise refusal


def _unless_refused(run: GraphRun, node: str, update: Any) -> Any:
    """Older releases of langchain put a failed summary's error in place of the history."""
    if run.last_refusal and node.startswith("SummarizationMiddleware."):
        raise run.last_refusal
    return update
