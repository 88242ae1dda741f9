"""The package's own threads. Giving them work takes no lock, so a finalizer may do it anywhere.

ThreadPoolExecutor will not do. Its `submit` holds a lock that is not re-entrant, and the garbage
collector can end a stream, and so submit work, in the middle of another `submit`.
"""

import queue
import sys
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from contextvars import Context
from functools import partial
from typing import TypeVar

_IDLE_SECONDS = 2.0  # How long a thread waits for more work before it ends.
_WATCH_SECONDS = 0.005

T = TypeVar("T")


def start_daemon(name: str, work: Callable[[], None]) -> bool:
    """Returns False if no thread can start now. The thread gets none of the caller's context."""
    if sys.is_finalizing():  # Python 3.11 would wait for the thread for ever.
        return False
    try:
        Context().run(lambda: threading.Thread(target=work, name=name, daemon=True).start())
    except RuntimeError:
        return False
    return True


class Daemon:
    """One thread that runs `step` whenever it is woken, and ends when it has long been idle.

    `step` must not raise. It returns the seconds after which to run it again, or None if it has
    nothing left to do. Where no thread can run, as when Python exits, `wake` runs it instead.
    """

    def __init__(self, name: str, step: Callable[[], float | None]) -> None:
        self._name = name
        self._step = step
        self._is_wanted = False
        # Its one key is set with `setdefault`, by the thread that is to run the steps.
        self._alarm: dict[None, queue.SimpleQueue[None]] = {}
        self._thread: int | None = None

    @property
    def is_running(self) -> bool:
        return bool(self._alarm)

    @property
    def is_this_thread(self) -> bool:
        return self._thread == threading.get_ident()

    def wake(self) -> None:
        self._is_wanted = True
        if sys.is_finalizing() and not self.is_this_thread:
            self._alarm.clear()  # Its thread will never run again.
        if alarm := self._alarm.get(None):
            alarm.put(None)
        elif not start_daemon(self._name, self._serve):
            self._serve(may_wait=False)

    def _serve(self, may_wait: bool = True) -> None:
        alarm: queue.SimpleQueue[None] = queue.SimpleQueue()  # Only now, as gevent may patch it.
        # A wake can come just as the steps end, so this is asked again afterwards.
        while self._is_wanted and self._alarm.setdefault(None, alarm) is alarm:
            try:
                self._thread = threading.get_ident()
                self._take_steps(alarm, may_wait)
            finally:
                self._thread = None
                self._alarm.clear()

    def _take_steps(self, alarm: queue.SimpleQueue[None], may_wait: bool) -> None:
        is_idle = False
        while True:
            while not alarm.empty():
                alarm.get()
            self._is_wanted = False
            pause = self._step()
            if pause == 0:
                is_idle = False
                continue
            if not may_wait or (is_idle and pause is None):
                return
            try:
                alarm.get(timeout=pause or _IDLE_SECONDS)
                is_idle = False
            except queue.Empty:
                is_idle = pause is None


class Workers:
    """A few threads for quick jobs, and more only while jobs are slow. It shrinks to nothing.

    Args:
        patience: The seconds after which a job is slow, and must hold up no other.
    """

    _FEWEST = 3

    def __init__(self, name: str, most_threads: int, patience: float) -> None:
        self._name = name
        self._most_threads = most_threads
        self._patience = patience
        self._jobs: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self._unfinished: set[Callable[[], None]] = set()
        self._threads: dict[object, float | None] = {}  # When each began the job that it is at.
        # It starts the threads, which in a busy process would stall an event loop for a while each.
        self._watcher = Daemon(f"{name}-watcher", self._add_threads)
        self._is_watching = False

    def submit(self, work: Callable[[], T]) -> Future[T]:
        future: Future[T] = Future()
        job = partial(_do, work, future)
        if sys.is_finalizing():
            job()
            return future
        if not isinstance(self._jobs, queue.SimpleQueue) and not self._unfinished:
            self._jobs, self._threads = queue.SimpleQueue(), {}  # gevent has patched `queue`.
        self._unfinished.add(job)
        self._jobs.put(job)
        if not (self._is_watching and self._watcher.is_running):
            self._watcher.wake()
        return future

    def wait_until_idle(self, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while self._unfinished and time.monotonic() < deadline:
            time.sleep(_WATCH_SECONDS)

    def _add_threads(self) -> float | None:
        self._is_watching = False
        if not self._unfinished:
            return None
        long_ago = time.monotonic() - self._patience
        slow = sum(1 for began in self._threads.copy().values() if began and began < long_ago)
        wanted = min(self._FEWEST + 2 * slow, len(self._unfinished), self._most_threads)
        for _ in range(wanted - len(self._threads)):
            thread = object()
            self._threads[thread] = None
            if not start_daemon(self._name, partial(self._serve, thread, _IDLE_SECONDS)):
                self._serve(thread, idle_seconds=0)
                return None
        self._is_watching = True
        return _WATCH_SECONDS

    def _serve(self, thread: object, idle_seconds: float) -> None:
        jobs, threads = self._jobs, self._threads
        with suppress(queue.Empty):
            while True:
                job = jobs.get(timeout=idle_seconds)
                threads[thread] = time.monotonic()
                job()
                threads[thread] = None
                self._unfinished.discard(job)
                del job  # An idle thread must not keep its last job's objects alive.
        del threads[thread]


def result_within(future: Future[T], seconds: float | None) -> T:
    """Like `future.result`, but for a deliberate, short wait on an event loop.

    Servers that forbid blocking calls there, such as `langgraph dev`, look for waits on a lock.
    """
    done: queue.SimpleQueue[Future[T]] = queue.SimpleQueue()
    future.add_done_callback(done.put)
    try:
        return done.get(timeout=seconds).result()
    except queue.Empty:
        raise TimeoutError from None


def on_another_thread(name: str, work: Callable[[], T]) -> Future[T]:
    future: Future[T] = Future()
    if not start_daemon(name, partial(_do, work, future)):
        _do(work, future)
    return future


def _do(work: Callable[[], T], future: Future[T]) -> None:
    if future.set_running_or_notify_cancel():
        try:
            future.set_result(work())
        except BaseException as error:
            future.set_exception(error)
