"""The wraps of LangChain's tools, which do not run once a cap is reached, and of its retrievers."""

from contextlib import ExitStack
from typing import Any

from langchain_core.callbacks import AsyncCallbackManager, CallbackManager

from .._meter.handler import Handler
from .._meter.scope import Scope
from .._meter.threads import setting
from .._meter.wrapped import Wrapped
from .._values.errors import BudgetError
from ._scope import as_a_step, ours_in, scope_of
from ._steps import TOOL


def run(call: Wrapped) -> Any:
    scope = _scope(call)
    if scope is None:
        return call.proceed()
    try:
        for meter in scope.meters:
            meter.check(f"The tool {call.instance.name!r}")
    except BudgetError as error:
        refusal = scope.to_raise(error)
        _tell_of_a_start(CallbackManager, call).on_tool_error(refusal)
        raise refusal from error.__cause__
    with _in_its_own_blocks(call), setting(TOOL, _tool_and_agent(call)):
        return call.proceed()


async def arun(call: Wrapped) -> Any:
    scope = _scope(call)
    if scope is None:
        return await call.proceed()
    try:
        for meter in scope.meters:
            await meter.acheck(f"The tool {call.instance.name!r}")
    except BudgetError as error:
        refusal = scope.to_raise(error)
        started = await _tell_of_a_start(AsyncCallbackManager, call)
        await started.on_tool_error(refusal)
        raise refusal from error.__cause__
    with _in_its_own_blocks(call), setting(TOOL, _tool_and_agent(call)):
        return await call.proceed()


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


def _in_its_own_blocks(call: Wrapped) -> ExitStack:
    """LangChain does not pass the `callbacks` of a tool or a chain on to the calls inside it."""
    blocks = ExitStack()
    for each in ours_in(getattr(call.instance, "callbacks", None)):
        if isinstance(each, Handler):
            blocks.enter_context(each)
    return blocks


def _tool_and_agent(call: Wrapped) -> tuple[str, object]:
    return call.instance.name, (call.kwargs.get("metadata") or {}).get("lc_agent_name")


def _tell_of_a_start(kind: Any, call: Wrapped) -> Any:
    """So that tracers show a refused tool as a run that failed."""
    tool, given = call.instance, call.kwargs.get
    manager = kind.configure(
        given("callbacks"),
        tool.callbacks,
        inheritable_tags=given("tags"),
        inheritable_metadata=given("metadata"),
    )
    described = {"name": tool.name, "description": tool.description}
    return manager.on_tool_start(described, "", name=given("run_name"), run_id=given("run_id"))
