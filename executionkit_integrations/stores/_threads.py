"""Threads that wait for a store. All of this also works in a finalizer, and as Python exits."""

import queue
import sys
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from typing import TypeVar

_IDLE_SECONDS = 2.0  # How long a thread waits for more work before it ends.

T = TypeVar("T")


def start_daemon(name: str, work: Callable[[], None]) -> bool:
    """Returns False if no thread can start now."""
    if sys.is_finalizing():  # Python 3.11 would wait for the thread for ever.
        return False
    try:
        threading.Thread(target=work, name=name, daemon=True).start()
    except RuntimeError:
        return False
    return True


class Workers:
    """A pool that grows with its work and shrinks to nothing.

    ThreadPoolExecutor will not do. Its `submit` holds a lock that is not re-entrant, and the
    garbage collector can end a stream, and so submit a settle, in the middle of another `submit`.
    """

    def __init__(self, name: str, most_threads: int) -> None:
        self._name = name
        self._most_threads = most_threads
        self._lock = threading.RLock()
        self._jobs: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self._threads = 0
        self._unfinished = 0

    def submit(self, work: Callable[[], T]) -> Future[T]:
        """As Python exits and no thread can run, the work is done before this returns."""
        future: Future[T] = Future()
        if sys.is_finalizing():
            _do(work, future)
            return future
        with self._lock:
            if not self._threads and not self._unfinished:
                self._jobs = queue.SimpleQueue()  # Anew, as gevent may have patched `queue`.
            self._unfinished += 1
            self._jobs.put(partial(_do, work, future))
            needs_thread = self._threads < min(self._unfinished, self._most_threads)
        if needs_thread and not start_daemon(self._name, partial(self._serve, _IDLE_SECONDS)):
            self._serve(0)
        return future

    def wait_until_idle(self, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while self._unfinished and time.monotonic() < deadline:
            time.sleep(0.005)

    def _serve(self, idle_seconds: float) -> None:
        # A thread counts itself, so that an interrupted `submit` cannot count one that never ran.
        with self._lock:
            if self._threads >= self._most_threads:
                return
            self._threads += 1
        while True:
            try:
                self._jobs.get(timeout=idle_seconds)()
            except queue.Empty:
                with self._lock:
                    if self._jobs.empty():
                        self._threads -= 1
                        return
            else:
                with self._lock:
                    self._unfinished -= 1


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
