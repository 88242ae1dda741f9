"""Runs users' callbacks, in their caller's context and never on a store's threads.

A callback that fails breaks neither the call nor the totals.
"""

import asyncio
import inspect
from collections import deque
from collections.abc import Awaitable, Iterable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from contextvars import ContextVar, copy_context
from functools import partial
from itertools import chain
from typing import TypeVar

from .._values.periods import Slot
from .._values.warn import logger
from ..stores._threads import result_within
from ..stores._types import Balance
from .check import Payer
from .listeners import Callback, Listeners
from .threads import pool
from .waits import Wait, Work

T = TypeVar("T")

_LOOP_SECONDS = 0.05  # How long sync code on an event loop waits for plain callbacks.

# An `async with handler:` block collects here the callbacks that its calls could not await.
_UNAWAITED: ContextVar[set[Future[None]] | None] = ContextVar("executionkit_notices", default=None)
_running: set[Future[None]] = set()  # An event loop refers to its tasks only weakly.


class Notices:
    """The callbacks that one call has made due. They are told once its money is settled."""

    def __init__(self, uses_shared_store: bool) -> None:
        self._uses_shared_store = uses_shared_store
        # Each item gives callbacks with their argument. An alert's asks the store as it is read.
        self._due: deque[Iterable[tuple[Callback, object]]] = deque()
        self._were_told = False
        self.warnings: list[tuple[Payer, str]] = []  # Each with the payer that is to give it.
        if uses_shared_store:
            # The caller's, as a cost may land after the caller has gone on.
            self._context = copy_context()
            self._loop = asyncio._get_running_loop()

    def add(self, callbacks: Iterable[Callback], argument: object) -> None:
        if pairs := [(callback, argument) for callback in callbacks]:
            self._due.append(pairs)

    def add_alerts(self, listeners: Listeners, slot: Slot, added: int, balance: Balance) -> None:
        """Alerts come before the other callbacks. A store's writer calls this, maybe late."""
        for fraction, has_crossed in reversed(listeners.alerts_after(slot, added, balance)):
            self._due.appendleft(listeners.fire(fraction, has_crossed, slot, balance))
        if self._were_told and self._due:
            self._call_in_the_pool()

    def tell_after(self, work: Work[T]) -> Work[T]:
        """Do the work, and then tell what it made due, however it ends."""
        try:
            result = yield from work
        except Exception:
            yield Wait(self.tell, self.atell)
            raise
        except BaseException:
            self.tell(loop_seconds=0)  # A caller that is cancelled has still spent the money.
            raise
        self._were_told = True
        if self._due:
            yield Wait(self.tell, self.atell)
        return result

    def tell(self, loop_seconds: float | None = None) -> None:
        """From sync code. On an event loop, `async def` callbacks become tasks."""
        self._were_told = True
        if not self._due:
            return
        loop = asyncio._get_running_loop()
        if loop and self._uses_shared_store:
            seconds = _LOOP_SECONDS if loop_seconds is None else loop_seconds
            with suppress(TimeoutError):
                result_within(self._call_in_the_pool(), seconds)
        else:
            self._call_all(loop)

    async def atell(self) -> None:
        self._were_told = True
        if not self._due:
            return
        # Both waits are shielded, as a caller that is cancelled has still spent the money.
        if self._uses_shared_store:
            task = await asyncio.shield(asyncio.wrap_future(self._call_in_the_pool()))
        else:
            task = self._call_all(asyncio.get_running_loop())
        if task:
            await asyncio.shield(asyncio.wrap_future(task))

    def warn(self) -> None:
        """Call this last of all, as a warning may be set to raise."""
        for payer, warning in self.warnings:
            payer.warn(warning)

    def _call_in_the_pool(self) -> Future[Future[None] | None]:
        """A callback may read the tracker, which must not block an event loop or the writer."""
        return pool().submit(partial(self._context.copy().run, self._call_all, self._loop))

    def _call_all(self, loop: asyncio.AbstractEventLoop | None) -> Future[None] | None:
        """Call every callback. The async ones go on as a task, if the caller's loop still runs."""
        awaitables: list[Awaitable[object]] = []
        for callback, argument in chain.from_iterable(_taken_from(self._due)):
            with _failure_logged():
                result = callback(argument)
                if inspect.iscoroutine(result):
                    awaitables.append(result)
        if not awaitables:
            return None
        if loop is None or not loop.is_running():
            asyncio.run(_await_each(awaitables))
            return None
        future = asyncio.run_coroutine_threadsafe(_await_each(awaitables), loop)
        for futures in (_running, _UNAWAITED.get()):
            if futures is not None:
                futures.add(future)
                future.add_done_callback(futures.discard)
        return future


def collect_unawaited() -> None:
    """At the start of an `async with` block. Blocks in other tasks keep their own collection."""
    _UNAWAITED.set(set(_UNAWAITED.get() or ()))


async def await_unawaited() -> None:
    """At the end of an `async with` block, so that a program does not exit before them."""
    for future in list(_UNAWAITED.get() or ()):
        await asyncio.shield(asyncio.wrap_future(future))


async def _await_each(awaitables: list[Awaitable[object]]) -> None:
    _UNAWAITED.set(None)  # Or else a block that a callback opens would wait for that callback.
    for awaitable in awaitables:
        with _failure_logged():
            await awaitable


@contextmanager
def _failure_logged() -> Iterator[None]:
    try:
        yield
    except Exception:
        logger.exception("A tracker's callback failed. The totals are not affected.")


def _taken_from(items: deque[T]) -> Iterator[T]:
    """Each item goes to one thread only, even if two take from it."""
    with suppress(IndexError):
        while items:
            yield items.popleft()
