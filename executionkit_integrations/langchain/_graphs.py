"""The wraps of LangGraph: of an agent that has `BudgetMiddleware`, and of an async store."""

from functools import partial
from typing import Any

import wrapt

from .._meter.agent import current_agent
from .._meter.following import AsyncFollowed, follow
from .._meter.scope import finders
from .._meter.wrapped import Wrapped, at_the_first_async_read, at_the_first_read, result_of
from .._providers.fields import part
from .._tracker.waits import Work, run_async, run_sync
from ._agents import Budgeted, GraphRun


def stream(call: Wrapped) -> Any:
    middleware, steps = _guarded_by(call.instance), call.proceed()
    if middleware is None:
        return steps
    return at_the_first_read(lambda: follow(steps, GraphRun(middleware)))


def astream(call: Wrapped) -> Any:
    middleware, steps = _guarded_by(call.instance), call.proceed()
    if middleware is None:
        return steps

    async def start() -> Any:
        return AsyncFollowed(steps, GraphRun(middleware))

    return at_the_first_async_read(start)


def _guarded_by(graph: Any) -> Budgeted | None:
    """A graph's middleware of ours, if it has one. Its nodes are then given their guards."""
    nodes = {name: part(node, "bound") for name, node in (part(graph, "nodes") or {}).items()}
    # Each hook of a middleware, such as `after_model`, is the function of a node.
    owners = (part(part(node, "func"), "__self__") for node in nodes.values())
    middleware = next((owner for owner in owners if isinstance(owner, Budgeted)), None)
    for name, node in nodes.items() if middleware else ():
        for field, guard in (("func", _guard), ("afunc", _aguard)):
            function = part(node, field)
            if function and not isinstance(function, _Guarded):
                setattr(node, field, _Guarded(function, partial(guard, name)))
    return middleware


class _Guarded(wrapt.FunctionWrapper):  # type: ignore[type-arg]
    pass


def _guard(node: str, function: Any, _: object, args: Any, kwargs: Any) -> Any:
    return run_sync(_run_node(node, args[0], partial(function, *args, **kwargs)))


async def _aguard(node: str, function: Any, _: object, args: Any, kwargs: Any) -> Any:
    return await run_async(_run_node(node, args[0], partial(function, *args, **kwargs)))


def _run_node(node: str, state: Any, function: Any) -> Work[Any]:
    run = current_agent()
    return run.run_node(node, state, function) if isinstance(run, GraphRun) else result_of(function)


async def use_store(call: Wrapped) -> Any:
    """An async store embeds for all its callers on one task, where no budget could be theirs.

    Its base class does the same work on the caller's own task.
    """
    from langgraph.store.base import BaseStore

    if any(finder.is_in_force() for finder in finders):
        call.method = partial(getattr(BaseStore, call.name), call.instance)
    return await call.proceed()
