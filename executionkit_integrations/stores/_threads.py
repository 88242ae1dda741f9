"""Threads for one job each, and waiting for them."""

import queue
import sys
import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextvars import Context
from functools import partial
from typing import TypeVar

from ._forks import note_end_of_thread

T = TypeVar("T")


def start_daemon(name: str, work: Callable[[], None]) -> bool:
    """Returns False if no thread can start now. The thread gets none of the caller's context."""
    if sys.is_finalizing():  # Python 3.11 would wait for the thread for ever.
        return False

    def run() -> None:
        try:
            work()
        finally:
            note_end_of_thread()

    try:
        Context().run(lambda: threading.Thread(target=run, name=name, daemon=True).start())
    except RuntimeError:
        return False
    return True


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
    if not start_daemon(name, partial(fulfil, work, future)):
        fulfil(work, future)
    return future


def fulfil(work: Callable[[], T], future: Future[T]) -> None:
    if future.set_running_or_notify_cancel():
        try:
            future.set_result(work())
        except BaseException as error:
            future.set_exception(error)
