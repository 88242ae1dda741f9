"""The wraps of LangGraph: of an agent that has `BudgetMiddleware`, and of an async store."""

from functools import partial
from typing import Any

import wrapt

from .._meter.agent import current_agent
from .._meter.coroutines import as_async, run_now
from .._meter.following import AsyncFollowed, follow
from .._meter.scope import finders
from .._meter.wrapped import Wrapped, at_the_first_async_read, at_the_first_read
from .._providers.fields import part
from ._agents import Budgeted, GraphRun


def stream(call: Wrapped) -> Any:
    middleware, steps = _guarded_by(call.instance), call.proceed()
    if middleware is None:
        return steps
    return at_the_first_read(lambda: follow(steps, GraphRun(middleware, is_async=False)))


def astream(call: Wrapped) -> Any:
    middleware, steps = _guarded_by(call.instance), call.proceed()
    if middleware is None:
        return steps
    start = as_async(lambda: AsyncFollowed(steps, GraphRun(middleware, is_async=True)))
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
    return run_now(_aguard(node, as_async(function), None, args, kwargs))


async def _aguard(node: str, function: Any, _: object, args: Any, kwargs: Any) -> Any:
    run, work = current_agent(), partial(function, *args, **kwargs)
    return await (run.run_node(node, args[0], work) if isinstance(run, GraphRun) else work())


async def use_store(call: Wrapped) -> Any:
    """An async store embeds for all its callers on one task, where no budget could be theirs.

    Its base class does the same work on the caller's own task.
    """
    from langgraph.store.base import BaseStore

    if any(finder.is_in_force() for finder in finders):
        call.method = partial(getattr(BaseStore, call.name), call.instance)
    return await call.proceed()
