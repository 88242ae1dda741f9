"""Lets sync code use a rule that is written once, as a coroutine.

Given only sync work to do, such a coroutine never suspends, and so it needs no event loop.
"""

from collections.abc import Awaitable, Callable, Coroutine
from typing import Any, TypeVar

_Result = TypeVar("_Result")


def run_now(coroutine: Coroutine[Any, Any, _Result]) -> _Result:
    try:
        coroutine.send(None)
    except StopIteration as end:
        result: _Result = end.value
        return result
    raise AssertionError("A coroutine that was run by sync code has waited for an event loop.")


def as_async(function: Callable[..., _Result]) -> Callable[..., Awaitable[_Result]]:
    """The function still runs on the caller's thread, and blocks it."""

    async def call(*args: Any, **kwargs: Any) -> _Result:
        return function(*args, **kwargs)

    return call
