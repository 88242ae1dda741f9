"""Runs users' callbacks, in their caller's context and never on a store's threads.

A callback that fails breaks neither the call nor the totals.
"""

import asyncio
import inspect
import os
from collections.abc import Awaitable, Callable, Iterable
from concurrent.futures import Future
from contextlib import suppress
from contextvars import Context, ContextVar, copy_context
from functools import cache, partial
from multiprocessing.util import Finalize
from typing import TypeVar

from .._values.periods import Slot
from .._values.warn import logger
from ..stores._threads import Workers, result_within
from ..stores._types import Balance
from .check import Payer
from .client import StoreClient
from .listeners import Callback, Listeners

T = TypeVar("T")

_LOOP_SECONDS = 0.05  # How long sync code on an event loop waits for plain callbacks.
_SLOW_SECONDS = 0.025  # After this long, a callback holds up no other.
_EXIT_SECONDS = 30.0  # How long a process that exits waits for callbacks.
_MOST_THREADS = 256
_FAILED = "A tracker's callback failed. The totals are not affected."

# An `async with handler:` block collects here the callbacks that its calls could not await.
_UNAWAITED: ContextVar[set[Future[None]] | None] = ContextVar("executionkit_notices", default=None)
_running: set[Future[None]] = set()  # An event loop refers to its tasks only weakly.


class Notices:
    """The callbacks that one call has made due. They are told once its money is settled."""

    def __init__(self, uses_shared_store: bool) -> None:
        self._uses_shared_store = uses_shared_store
        # Each item gives callbacks with their argument. An alert's asks the store as it is read.
        self._due: list[Iterable[tuple[Callback, object]]] = []
        self.warnings: list[tuple[Payer, str]] = []  # Each with the payer that is to give it.
        if uses_shared_store:
            # The caller's, as the settle itself may run on a store's thread.
            self._context = copy_context()
            self._loop = asyncio._get_running_loop()

    def add(self, callbacks: Iterable[Callback], argument: object) -> None:
        if pairs := [(callback, argument) for callback in callbacks]:
            self._due.append(pairs)

    def add_alerts(self, listeners: Listeners, slot: Slot, added: int, balance: Balance) -> None:
        for fraction, has_crossed in listeners.alerts_after(slot, added, balance):
            self._due.append(listeners.fire(fraction, has_crossed, slot, balance))

    def tell(self) -> None:
        """From sync code. On an event loop, `async def` callbacks become tasks."""
        if not self._due:
            return
        loop = asyncio._get_running_loop()
        if loop and self._uses_shared_store:
            called = _on_a_thread(lambda: self._call_all(loop), copy_context())
            with suppress(TimeoutError):
                result_within(called, _LOOP_SECONDS)
        else:
            self._call_all(loop)

    async def atell(self) -> None:
        if not self._due:
            return
        if not self._uses_shared_store:
            await _await_each(self._call_each())
            return
        loop = asyncio.get_running_loop()
        # Shielded, as a caller that is cancelled has still spent the money.
        called = _on_a_thread(lambda: self._call_all(loop), copy_context())
        if awaited := await asyncio.shield(asyncio.wrap_future(called)):
            await asyncio.shield(asyncio.wrap_future(awaited))

    async def atell_after(self, client: StoreClient, settle: Callable[[], T]) -> T:
        """Settle without blocking the event loop, and then tell what that made due."""
        if not client.is_shared:
            result = settle()
        else:
            settled: Future[None] = Future()

            def settle_and_signal() -> T:
                try:
                    return settle()
                finally:
                    settled.set_result(None)

            try:
                result = await client.run(settle_and_signal)
            except asyncio.CancelledError:
                telling = partial(self._call_all, asyncio.get_running_loop())
                context = copy_context()
                settled.add_done_callback(lambda _: _on_a_thread(telling, context))
                raise
        await self.atell()
        return result

    def warn(self) -> None:
        """Call this last of all, as a warning may be set to raise."""
        for payer, warning in self.warnings:
            payer.warn(warning)

    def later(self, note: Callable[[T, "Notices"], None]) -> Callable[[T], None]:
        """For a settle that a shared store lands late: a function to note and tell of it."""
        context, loop = self._context, self._loop
        _workers_of(os.getpid())  # Made now, as a pool that is made during exit is not waited for.

        def on_landing(result: T) -> None:
            notices = Notices(uses_shared_store=True)
            note(result, notices)
            if notices._due:
                _on_a_thread(lambda: notices._call_all(loop), context.copy())

        return on_landing

    def _call_each(self) -> list[Awaitable[object]]:
        """Call every callback. Returns what the async ones have left to do."""
        due, self._due = self._due, []
        awaitables: list[Awaitable[object]] = []
        for pairs in due:
            for callback, argument in pairs:
                try:
                    result = callback(argument)
                except Exception:
                    logger.exception(_FAILED)
                    continue
                if inspect.iscoroutine(result):
                    awaitables.append(result)
        return awaitables

    def _call_all(self, loop: asyncio.AbstractEventLoop | None) -> Future[None] | None:
        """Call every callback, the async ones on the caller's loop if that is still running."""
        awaitables = self._call_each()
        if not awaitables:
            return None
        if loop is None or not loop.is_running():
            asyncio.run(_await_each(awaitables))
            return None
        future = asyncio.run_coroutine_threadsafe(_await_in_a_task(awaitables), loop)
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


async def _await_in_a_task(awaitables: list[Awaitable[object]]) -> None:
    _UNAWAITED.set(None)  # Or else a block that a callback opens would wait for that callback.
    await _await_each(awaitables)


async def _await_each(awaitables: list[Awaitable[object]]) -> None:
    for awaitable in awaitables:
        try:
            await awaitable
        except Exception:
            logger.exception(_FAILED)


def _on_a_thread(work: Callable[[], T], context: Context) -> Future[T]:
    return _workers_of(os.getpid()).submit(partial(context.run, work))


@cache
def _workers_of(pid: int) -> Workers:
    """One pool for each process, which is all that `pid` is for."""
    workers = Workers("cost-callback", _MOST_THREADS, _SLOW_SECONDS)
    # Its priority puts it after the last costs have landed, as they can make alerts due.
    Finalize(None, workers.wait_until_idle, [_EXIT_SECONDS], exitpriority=0)
    return workers
