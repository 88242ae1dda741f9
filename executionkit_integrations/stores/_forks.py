"""Keeps a fork from copying a held native lock, for which the child would wait for ever.

OpenSSL, which both network stores use, takes such locks while it connects. It takes one more as a
thread that has used it ends, after the last of that thread's Python code.

This takes no lock itself, so a finalizer may use a store at any point.
"""

import os
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager

# Work that has taken this long is waiting for the network, where it holds no such lock.
_PATIENCE_SECONDS = 1.0
_POLL_SECONDS = 0.0005

# Threads go by their native ids, which a thread's greenlets share. Each time is when it began.
_forking: set[int] = set()
_working: dict[object, tuple[int, float]] = {}
_ending: deque[tuple[int, float]] = deque(maxlen=1000)


@contextmanager
def between_forks() -> Iterator[None]:
    """Another thread's fork comes before or after this block, unless one of the two is slow."""
    thread, work = threading.get_native_id(), object()

    def must_give_way() -> bool:
        # First: a fork announces itself and then looks, so at least one of us sees the other.
        _working[work] = thread, time.monotonic()
        if is_held_up := bool(_forking - {thread}):
            del _working[work]
        return is_held_up

    try:
        _wait_while(must_give_way)
        yield
    finally:
        _working.pop(work, None)


def note_end_of_thread() -> None:
    """The last thing that each of our threads does."""
    with between_forks():
        _ending.append((threading.get_native_id(), time.monotonic()))


def _before_fork() -> None:
    forker = threading.get_native_id()

    def holding_up(threads: Iterable[tuple[int, float]]) -> list[int]:
        long_ago = time.monotonic() - _PATIENCE_SECONDS
        return [thread for thread, began in threads if thread != forker and began > long_ago]

    _forking.add(forker)
    _wait_while(lambda: bool(holding_up(_working.copy().values())))
    _wait_while(lambda: any(map(_is_alive, holding_up(_ending.copy()))))


def _is_alive(thread: int) -> bool:
    """Before Python 3.13, `join` returns too early. Only on Linux is this ever True."""
    return os.path.exists(f"/proc/self/task/{thread}")


def _wait_while(condition: Callable[[], bool]) -> None:
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while condition() and time.monotonic() < deadline:
        time.sleep(_POLL_SECONDS)


def _in_child() -> None:
    _forking.clear()
    _working.clear()
    _ending.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_before_fork,
        after_in_parent=lambda: _forking.discard(threading.get_native_id()),
        after_in_child=_in_child,
    )
