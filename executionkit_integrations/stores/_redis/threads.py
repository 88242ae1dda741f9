"""Threads for work that its caller may have to stop waiting for."""

import queue
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from .._threads import start_daemon

Work = Callable[[], None]

_IDLE_SECONDS = 5.0


class Threads:
    """Unlike a ThreadPoolExecutor, these let Python exit while one hangs, and work as it exits.

    They are reused because starting a thread takes longer than a command to a nearby Redis.
    """

    def __init__(self) -> None:
        self._idle: list[queue.SimpleQueue[Work]] = []  # The inbox of each idle thread.

    def start(self, work: Work) -> None:
        """If no thread can run the work now, the caller's does."""
        inbox = None
        if not sys.is_finalizing():
            with suppress(IndexError):
                inbox = self._idle.pop()
        if inbox is not None:
            inbox.put(work)
        elif not start_daemon("cost-redis", partial(self._serve, work)):
            work()

    def _serve(self, work: Work) -> None:
        inbox: queue.SimpleQueue[Work] = queue.SimpleQueue()
        while True:
            work()
            self._idle.append(inbox)
            try:
                work = inbox.get(timeout=_IDLE_SECONDS)
            except queue.Empty:
                try:
                    self._idle.remove(inbox)
                    return
                except ValueError:  # A caller has just taken the inbox.
                    work = inbox.get()
