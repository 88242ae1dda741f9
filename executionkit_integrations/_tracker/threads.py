"""The package's own threads. Giving them work takes no lock, so a finalizer may do it anywhere.

ThreadPoolExecutor will not do. Its `submit` holds a lock that is not re-entrant, and the garbage
collector can end a stream, and so submit work, in the middle of another `submit`.
"""

import os
import sys
import threading
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from functools import cache, partial
from itertools import islice
from typing import TypeVar

from ..stores._threads import fulfil, start_daemon
from .waits import Bell

_IDLE_SECONDS = 2.0  # How long a thread waits for more work before it ends.
_FEWEST_THREADS, _MOST_THREADS = 3, 256
_SLOW_SECONDS = 0.025  # After this long, a job in the pool holds up no other.
_WATCH_SECONDS = 0.005

T = TypeVar("T")


class Daemon:
    """One thread that runs `step` whenever it is woken, and ends when it has long been idle.

    `step` must not raise. It returns the seconds after which to run it again, or None if it has
    nothing left to do. Where no thread can run, as when Python exits, `wake` runs it instead.
    """

    def __init__(self, name: str, step: Callable[[], float | None]) -> None:
        self._name = name
        self._step = step
        self._is_wanted = False
        # Its one key is set with `setdefault`, which is atomic, by the thread that runs the steps.
        self._bell: dict[None, Bell] = {}
        self._thread: int | None = None

    @property
    def is_running(self) -> bool:
        return bool(self._bell)

    @property
    def is_this_thread(self) -> bool:
        return self._thread == threading.get_ident()

    def wake(self) -> None:
        self._is_wanted = True
        if sys.is_finalizing() and not self.is_this_thread:
            self._bell.clear()  # Its thread will never run again.
        if bell := self._bell.get(None):
            bell.ring()
        elif not start_daemon(self._name, self._serve):
            self._serve(may_wait=False)

    def _serve(self, may_wait: bool = True) -> None:
        bell = Bell()  # Only now, as gevent may have patched `queue` since the last thread.
        # A wake can come just as the steps end, so this is asked again afterwards.
        while self._is_wanted and self._bell.setdefault(None, bell) is bell:
            try:
                self._thread = threading.get_ident()
                self._take_steps(bell, may_wait)
            finally:
                self._thread = None
                self._bell.clear()

    def _take_steps(self, bell: Bell, may_wait: bool) -> None:
        pause: float | None = 0
        while self._is_wanted or pause is not None:
            self._is_wanted = False
            pause = self._step()
            if pause == 0:
                continue
            if not may_wait:
                return
            bell.listen(pause or _IDLE_SECONDS)


class Pool:
    """A few threads for quick jobs, and more only while jobs are slow. It shrinks to nothing."""

    def __init__(self) -> None:
        self._jobs: deque[Callable[[], None]] = deque()
        self._busy_since: dict[int, float] = {}  # By the worker's number.
        steps = [partial(self._do_one, number) for number in range(_MOST_THREADS)]
        self._workers = [Daemon("cost-callback", step) for step in steps]
        # It starts the threads, which in a busy process would stall an event loop for a while each.
        self._watcher = Daemon("cost-callback-watcher", self._wake_workers)

    def submit(self, work: Callable[[], T]) -> Future[T]:
        future: Future[T] = Future()
        self._jobs.append(partial(fulfil, work, future))
        self._watcher.wake()
        return future

    def wait_until_idle(self, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while (self._jobs or self._busy_since) and time.monotonic() < deadline:
            time.sleep(_WATCH_SECONDS)

    def _wake_workers(self) -> float | None:
        long_ago = time.monotonic() - _SLOW_SECONDS
        busy = self._busy_since.copy()
        slow = sum(since < long_ago for since in busy.values())
        wanted = min(_FEWEST_THREADS + 2 * slow - len(busy), len(self._jobs))
        idle = (worker for number, worker in enumerate(self._workers) if number not in busy)
        for worker in islice(idle, max(wanted, 0)):
            worker.wake()
        return _WATCH_SECONDS if self._jobs else None

    def _do_one(self, worker: int) -> float | None:
        self._busy_since[worker] = time.monotonic()
        try:
            self._jobs.popleft()()
        except IndexError:  # No job is left. A job's own errors go to its future.
            return None
        finally:
            del self._busy_since[worker]
        return 0


def pool() -> Pool:
    """It runs users' callbacks, and the changes by hand that async code asks for."""
    return _pool_of(os.getpid())


@cache
def _pool_of(pid: int) -> Pool:
    """A fork has none of its parent's threads, which is all that `pid` is for."""
    return Pool()
