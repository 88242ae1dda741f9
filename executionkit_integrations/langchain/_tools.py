"""The wraps of LangChain's tools, which do not run once a cap is reached, and of its retrievers."""

from contextlib import ExitStack
from functools import partial
from typing import Any

from langchain_core.callbacks import AsyncCallbackManager, CallbackManager

from .._meter.handler import Handler
from .._meter.scope import Scope
from .._meter.threads import setting
from .._meter.wrapped import Wrapped, result_of
from .._tracker.waits import Work, run_async, run_sync
from .._values.errors import BudgetError
from ._scope import as_a_step, ours_in, scope_of
from ._steps import TOOL


def run(call: Wrapped) -> Any:
    scope = _scope(call)
    return run_sync(_run(scope, call)) if scope else call.proceed()


async def arun(call: Wrapped) -> Any:
    scope = _scope(call)
    return await (run_async(_run(scope, call)) if scope else call.proceed())


def invoke(call: Wrapped) -> Any:
    """A retriever or a classic chain sets no config, so its requests would miss its handlers."""
    with _in_its_own_blocks(call), as_a_step(call.argument(1, "config")):
        return call.proceed()


async def ainvoke(call: Wrapped) -> Any:
    with _in_its_own_blocks(call), as_a_step(call.argument(1, "config")):
        return await call.proceed()


def _scope(call: Wrapped) -> Scope | None:
    config = call.kwargs.get("config") or {"callbacks": call.kwargs.get("callbacks")}
    return scope_of(config, call.instance)


def _run(scope: Scope, call: Wrapped) -> Work[Any]:
    tool, given = call.instance, call.kwargs
    try:
        for meter in scope.meters:
            yield from meter.checking(f"The tool {tool.name!r}")
    except BudgetError as error:
        refusal = scope.to_raise(error)
        # So that tracers show a refused tool as a run that failed.
        started = yield from result_of(
            partial(_tell_of_a_start, CallbackManager, call),
            partial(_tell_of_a_start, AsyncCallbackManager, call),
        )
        yield from result_of(partial(started.on_tool_error, refusal))
        raise refusal from error.__cause__
    agent = (given.get("metadata") or {}).get("lc_agent_name")
    with _in_its_own_blocks(call), setting(TOOL, (tool.name, agent)):
        return (yield from result_of(call.proceed))


def _in_its_own_blocks(call: Wrapped) -> ExitStack:
    """LangChain does not pass the `callbacks` of a tool or a chain on to the calls inside it."""
    blocks = ExitStack()
    for each in ours_in(getattr(call.instance, "callbacks", None)):
        if isinstance(each, Handler):
            blocks.enter_context(each)
    return blocks


def _tell_of_a_start(kind: Any, call: Wrapped) -> Any:
    tool, given = call.instance, call.kwargs.get
    manager = kind.configure(
        given("callbacks"),
        tool.callbacks,
        inheritable_tags=given("tags"),
        inheritable_metadata=given("metadata"),
    )
    described = {"name": tool.name, "description": tool.description}
    return manager.on_tool_start(described, "", name=given("run_name"), run_id=given("run_id"))
