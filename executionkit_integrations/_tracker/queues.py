"""Queues of calls that wait for other calls' reservations, in order of arrival."""

import asyncio
import bisect
import contextlib
import threading
import time
from collections.abc import Hashable, Iterable
from operator import attrgetter

from ..stores._types import Balance

# The first waiter asks the store several times a second. If it has not for this long, its event
# loop must be held up.
ABSENT_SECONDS = 3.0

_BY_TICKET = attrgetter("ticket")


class Waiter:
    """A thread or a task that can be woken from any thread."""

    def __init__(self, ticket: int, loop: asyncio.AbstractEventLoop | None) -> None:
        self.ticket = ticket
        self.arrived_at = time.monotonic()
        self.queue: WaitQueue | None = None
        self.loop = loop
        self._thread_event = threading.Event()
        self._task_event = asyncio.Event()

    def wake(self) -> None:
        if self.loop is None:
            self._thread_event.set()
        else:
            with contextlib.suppress(RuntimeError):  # The loop has closed.
                self.loop.call_soon_threadsafe(self._task_event.set)

    def sleep(self, seconds: float) -> None:
        self._thread_event.wait(seconds)
        self._thread_event.clear()

    async def asleep(self, seconds: float) -> None:
        timer = asyncio.get_running_loop().call_later(seconds, self._task_event.set)
        try:
            await self._task_event.wait()
        finally:
            timer.cancel()
        self._task_event.clear()


class WaitQueue:
    """The waiters at one cap. Only the first asks the store, so waking grows linearly.

    A task whose loop has stopped, or is held up, is taken out so that the others can move.
    It joins again, in its old place, when its loop goes on.
    """

    def __init__(self, queues: "WaitQueues", budget: str, cap: Hashable) -> None:
        self.queues = queues
        self.budget = budget
        self.cap = cap  # As the code set it, with anything else that sets these waiters apart.
        self.waiters: list[Waiter] = []
        self.moved_at = 0.0  # When a call in this budget last ended.
        self.last_balance: Balance | None = None
        self._led_at = time.monotonic()  # When the first waiter last asked the store.

    def is_led_by(self, waiter: Waiter) -> bool:
        """Whether it is first, once the waiters of held-up loops ahead of it are taken out."""
        with self.queues.lock:
            now = time.monotonic()
            while waiter.queue is self and (first := self.waiters[0]) is not waiter:
                if first.loop is None or first.loop is waiter.loop:
                    return False
                if first.loop.is_running() and now - self._led_at < ABSENT_SECONDS:
                    return False
                self._take_out(first.loop)
                self._led_at = now
            self._led_at = now
            return waiter.queue is self

    def wake_first(self) -> None:
        while self.waiters and (loop := self.waiters[0].loop) and not loop.is_running():
            self._take_out(loop)
        if self.waiters:
            self.waiters[0].wake()

    def remove(self, waiter: Waiter) -> bool:
        """Returns whether it was the first."""
        if waiter.queue is not self:
            return False
        waiter.queue = None
        place = bisect.bisect_left(self.waiters, waiter.ticket, key=_BY_TICKET)
        del self.waiters[place]
        if not self.waiters:
            by_cap = self.queues.by_budget[self.budget]
            del by_cap[self.cap]
            if not by_cap:
                del self.queues.by_budget[self.budget]
        return place == 0

    def _take_out(self, loop: asyncio.AbstractEventLoop) -> None:
        """Remove this loop's waiters. Waking them makes them join again when it goes on."""
        for waiter in [each for each in self.waiters if each.loop is loop]:
            self.remove(waiter)
            waiter.wake()
        if self.waiters:
            self.waiters[0].wake()


class WaitQueues:
    """The queues of one store in this process."""

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.by_budget: dict[str, dict[Hashable, WaitQueue]] = {}

    def exists(self, budget: str, cap: Hashable) -> bool:
        return cap in self.by_budget.get(budget, ())

    def join(self, waiter: Waiter, budget: str, cap: Hashable) -> WaitQueue:
        with self.lock:
            by_cap = self.by_budget.setdefault(budget, {})
            queue = by_cap.setdefault(cap, WaitQueue(self, budget, cap))
            bisect.insort(queue.waiters, waiter, key=_BY_TICKET)
            waiter.queue = queue
            return queue

    def leave(self, waiter: Waiter) -> None:
        with self.lock:
            if (queue := waiter.queue) and queue.remove(waiter):
                queue.wake_first()

    def wake(self, budgets: Iterable[str]) -> None:
        """Tell the first waiters that money has moved in these budgets."""
        with self.lock:
            for budget in budgets:
                for queue in list(self.by_budget.get(budget, {}).values()):
                    queue.moved_at = time.monotonic()
                    queue.wake_first()
