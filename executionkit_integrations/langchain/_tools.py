"""The wraps of LangChain's tools, which do not run once a cap is reached, and of its retrievers."""

from contextlib import AbstractContextManager
from typing import Any

from langchain_core.callbacks import AsyncCallbackManager, CallbackManager

from .._meter.patching import argument
from .._meter.scope import Scope
from .._meter.threads import setting
from .._values.errors import BudgetError
from ._scope import as_a_step, scope_of
from ._steps import TOOL


def run(method: Any, tool: Any, args: Any, kwargs: Any) -> Any:
    scope = _scope(tool, kwargs)
    if scope is None:
        return method(*args, **kwargs)
    try:
        for meter in scope.meters:
            meter.check(f"The tool {tool.name!r}")
    except BudgetError as error:
        refusal = scope.to_raise(error)
        _tell_of_a_start(CallbackManager, tool, kwargs).on_tool_error(refusal)
        raise refusal from error.__cause__
    with _running(tool, kwargs):
        return method(*args, **kwargs)


async def arun(method: Any, tool: Any, args: Any, kwargs: Any) -> Any:
    scope = _scope(tool, kwargs)
    if scope is None:
        return await method(*args, **kwargs)
    try:
        for meter in scope.meters:
            await meter.acheck(f"The tool {tool.name!r}")
    except BudgetError as error:
        refusal = scope.to_raise(error)
        started = await _tell_of_a_start(AsyncCallbackManager, tool, kwargs)
        await started.on_tool_error(refusal)
        raise refusal from error.__cause__
    with _running(tool, kwargs):
        return await method(*args, **kwargs)


def invoke(method: Any, runnable: Any, args: Any, kwargs: Any) -> Any:
    """A retriever or a classic chain sets no config, so its requests would miss its handlers."""
    with as_a_step(argument(args, kwargs, 1, "config")):
        return method(*args, **kwargs)


async def ainvoke(method: Any, runnable: Any, args: Any, kwargs: Any) -> Any:
    with as_a_step(argument(args, kwargs, 1, "config")):
        return await method(*args, **kwargs)


def _scope(tool: Any, kwargs: Any) -> Scope | None:
    return scope_of(kwargs.get("config") or {"callbacks": kwargs.get("callbacks")}, tool)


def _running(tool: Any, kwargs: Any) -> AbstractContextManager[None]:
    return setting(TOOL, (tool.name, (kwargs.get("metadata") or {}).get("lc_agent_name")))


def _tell_of_a_start(kind: Any, tool: Any, kwargs: Any) -> Any:
    """So that tracers show a refused tool as a run that failed."""
    manager = kind.configure(
        kwargs.get("callbacks"),
        tool.callbacks,
        inheritable_tags=kwargs.get("tags"),
        inheritable_metadata=kwargs.get("metadata"),
    )
    described = {"name": tool.name, "description": tool.description}
    return manager.on_tool_start(
        described, "", name=kwargs.get("run_name"), run_id=kwargs.get("run_id")
    )
