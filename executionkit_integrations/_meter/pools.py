"""Keeps calls that wait from using up the threads that an event loop's other work needs.

A loop runs sync tools, graph nodes and DNS lookups on one small pool. Were it full of waiting
calls, the calls that they wait for could not finish, and every other user would hang too.
"""

import asyncio
import os
import sys
import threading
import weakref
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

_MOST_THREADS = 4_096
_DEFAULT_SIZE = min(32, (getattr(os, "process_cpu_count", os.cpu_count)() or 1) + 4)

_lock = threading.Lock()
_of_loops: weakref.WeakSet[Any] = weakref.WeakSet()


def note_use(pool: ThreadPoolExecutor) -> None:
    """Remember the pool if it is the default one of the loop that is giving it work."""
    loop = asyncio._get_running_loop()
    if loop is None or pool in _of_loops:
        return
    # uvloop does not show its pool, which has the default size. A user's own must not grow.
    unknown = pool if getattr(pool, "_max_workers", 0) == _DEFAULT_SIZE else None
    if getattr(loop, "_default_executor", unknown) is pool:
        with _lock:
            _of_loops.add(pool)


@contextmanager
def one_thread_more() -> Iterator[None]:
    """While this thread waits, whatever thread it is, as a pool's own may be waiting for it."""
    with ExitStack() as undo:
        with _lock:
            for pool in _of_loops:
                if pool._max_workers < _MOST_THREADS:
                    _grow(pool)
                    undo.callback(_shrink, pool)
        if _resize_anyios_pool(1):
            undo.callback(_resize_anyios_pool, -1)
        yield


def _grow(pool: Any) -> None:
    """ThreadPoolExecutor has no public way to change its size."""
    pool._max_workers += 1
    with suppress(RuntimeError):  # The pool has been shut down, or no thread can be started.
        while len(pool._threads) < pool._max_workers and not pool._work_queue.empty():
            threads = len(pool._threads)
            # Before Python 3.12 a pool counts busy threads as idle, and each try undoes one count.
            pool.submit(int)
            if len(pool._threads) == threads and not pool._idle_semaphore._value:
                return


def _shrink(pool: Any) -> None:
    with _lock:
        pool._max_workers -= 1


def _resize_anyios_pool(change: int) -> bool:
    """FastAPI and Starlette run sync endpoints and streams there. Returns whether this is in it."""
    anyio = sys.modules.get("anyio")

    def resize() -> None:
        anyio.to_thread.current_default_thread_limiter().total_tokens += change  # type: ignore[union-attr]

    if anyio is None or not threading.current_thread().name.startswith("AnyIO worker"):
        return False
    try:
        anyio.from_thread.run_sync(resize)
    except RuntimeError:  # Its loop has ended.
        return False
    return True
