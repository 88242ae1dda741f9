"""The threads that run users' callbacks, and changes by hand that async code asks for."""

import os
from collections.abc import Callable
from concurrent.futures import Future
from functools import cache
from typing import TypeVar

from ..stores._threads import Workers

T = TypeVar("T")


def in_the_pool(work: Callable[[], T]) -> Future[T]:
    return _pool_of(os.getpid()).submit(work)


def wait_for_the_pool(seconds: float) -> None:
    _pool_of(os.getpid()).wait_until_idle(seconds)


@cache
def _pool_of(pid: int) -> Workers:
    """One pool for each process, which is all that `pid` is for."""
    return Workers("cost-callback", 256, 0.025)
