"""Queues of calls that wait for other calls' reservations, in order of arrival."""

import asyncio
import bisect
import itertools
import os
import threading
import time
from collections.abc import Hashable, Iterable
from operator import attrgetter

from ..stores._types import Balance
from .waits import Bell

# The first waiter asks the store several times a second. If it has not for this long, its event
# loop must be held up.
ABSENT_SECONDS = 3.0

# Where a call waits: a store's identity with a budget's key, and what sets a cap's waiters apart.
Place = tuple[tuple[str, str], Hashable]

by_budget: dict[tuple[str, str], dict[Hashable, "WaitQueue"]] = {}
_lock = threading.RLock()
new_ticket = itertools.count().__next__
_BY_TICKET = attrgetter("ticket")


class WaitQueue:
    """The waiters at one cap. Only the first asks the store, so waking grows linearly."""

    def __init__(self, place: Place) -> None:
        self.place = place
        self.waiters: list[Waiter] = []
        self.moved_at = 0.0  # When a call in this budget last ended.
        self.led_at = time.monotonic()  # When the first waiter last asked the store.
        self.last_balance: Balance | None = None

    def wake_first(self) -> None:
        """Waiters whose event loops have stopped do not count."""
        for waiter in self.waiters:
            if waiter.loop is None or waiter.loop.is_running():
                waiter.bell.ring()
                return


class Waiter:
    """A thread, or a task of this loop. Its place in any queue goes by its ticket."""

    def __init__(self, ticket: int, loop: asyncio.AbstractEventLoop | None) -> None:
        self.loop = loop
        self.ticket = ticket
        self.arrived_at = time.monotonic()
        self.bell = Bell()
        self.queue: WaitQueue | None = None

    def join(self, place: Place) -> WaitQueue:
        """Stand in this queue and no other."""
        budget, cap = place
        with _lock:
            if self.queue is None or self.queue.place != place:
                self.leave()
                queue = by_budget.setdefault(budget, {}).setdefault(cap, WaitQueue(place))
                bisect.insort(queue.waiters, self, key=_BY_TICKET)
                self.queue = queue
            return self.queue

    def leave(self) -> None:
        with _lock:
            queue, self.queue = self.queue, None
            if queue is None:
                return
            del queue.waiters[bisect.bisect_left(queue.waiters, self.ticket, key=_BY_TICKET)]
            if queue.waiters and queue.waiters[0].ticket > self.ticket:
                queue.wake_first()
            if not queue.waiters:
                budget, cap = queue.place
                del by_budget[budget][cap]
                if not by_budget[budget]:
                    del by_budget[budget]

    def has_its_turn(self) -> bool:
        """Whether it is first. It takes out the tasks ahead whose loop has stopped or is held up.

        Those are woken, so that they join again, in their old places, when their loop goes on.
        """
        with _lock:
            queue, now = self.queue, time.monotonic()
            if queue is None:
                return False
            while (first := queue.waiters[0]) is not self:
                if first.loop is None or first.loop is self.loop:
                    return False
                if first.loop.is_running() and now - queue.led_at < ABSENT_SECONDS:
                    return False
                for absent in [each for each in queue.waiters if each.loop is first.loop]:
                    absent.leave()
                    absent.bell.ring()
                queue.led_at = now
            queue.led_at = now
            return True


def has_waiters(place: Place) -> bool:
    budget, cap = place
    return cap in by_budget.get(budget, ())


def wake(store: str, budgets: Iterable[str]) -> None:
    """Tell the first waiters that money has moved. It takes no lock, so a store's writer may."""
    for budget in budgets:
        for queue in by_budget.get((store, budget), {}).copy().values():
            queue.moved_at = time.monotonic()
            queue.wake_first()


def _after_fork() -> None:
    """The parent's waiters are not the child's, and one of them may have held the lock."""
    global _lock
    _lock = threading.RLock()
    for by_cap in list(by_budget.values()):
        for queue in list(by_cap.values()):
            for waiter in queue.waiters:
                waiter.queue = None
    by_budget.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
