"""Work that may have to wait, written once for sync and async callers.

Such work is a generator that yields each `Wait`. `run_sync` blocks at each and `run_async` awaits
it, so an async call takes no thread while it waits. An interrupt or a cancellation is raised in the
work at its `yield`, and the work must not wait again after that.
"""

import asyncio
import queue
import threading
from collections.abc import Awaitable, Callable, Generator
from contextlib import suppress
from functools import partial
from typing import NamedTuple, TypeVar, cast

T = TypeVar("T")


class Wait(NamedTuple):
    """Two ways to wait for the same thing."""

    blocking: Callable[[], object]
    awaiting: Callable[[], Awaitable[object]]


Work = Generator[Wait, None, T]


def run_sync(work: Work[T]) -> T:
    try:
        wait = next(work)
        while True:
            try:
                wait.blocking()
            except BaseException as error:
                wait = work.throw(error)
            else:
                wait = next(work)
    except StopIteration as end:
        return cast(T, end.value)


async def run_async(work: Work[T]) -> T:
    try:
        wait = next(work)
        while True:
            try:
                await wait.awaiting()
            except BaseException as error:
                wait = work.throw(error)
            else:
                wait = next(work)
    except StopIteration as end:
        return cast(T, end.value)


class Bell:
    """Wakes one thread or task, from any thread. A ring is kept until it is heard.

    Ringing takes no lock, so a finalizer may do it.
    """

    def __init__(self) -> None:
        self._rings: queue.SimpleQueue[None] = queue.SimpleQueue()
        self._wake: Callable[[], object] | None = None

    def ring(self) -> None:
        self._rings.put(None)
        if wake := self._wake:
            with suppress(RuntimeError):  # The thread is awake, or the task's loop has closed.
                wake()

    def wait(self, seconds: float) -> Wait:
        """Until it rings, or for this long."""
        return Wait(partial(self.listen, seconds), partial(self.alisten, seconds))

    def listen(self, seconds: float) -> None:
        if asyncio._get_running_loop():
            # Servers such as `langgraph dev` forbid waiting for a lock here, however briefly.
            with suppress(queue.Empty):
                self._rings.get(timeout=seconds)
        else:
            self._wait_on_a_lock(seconds)
        self._clear()

    async def alisten(self, seconds: float) -> None:
        loop, woken = asyncio.get_running_loop(), asyncio.Event()
        timer = loop.call_later(seconds, woken.set)
        self._wake = partial(loop.call_soon_threadsafe, woken.set)
        try:
            if self._rings.empty():
                await woken.wait()
        finally:
            self._wake = None
            timer.cancel()
        self._clear()

    def _wait_on_a_lock(self, seconds: float) -> None:
        """Before Python 3.13, a queue waits for ever if its time runs out in a signal's handler.

        It may also do so if the time is very short.
        """
        asleep = threading.Lock()
        asleep.acquire()
        self._wake = asleep.release
        try:
            if self._rings.empty():
                asleep.acquire(timeout=seconds)
        finally:
            self._wake = None

    def _clear(self) -> None:
        while not self._rings.empty():
            self._rings.get()
