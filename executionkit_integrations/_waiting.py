"""Lines of calls that wait for other calls' reservations, in order of arrival."""

import asyncio
import bisect
import contextlib
import threading
import time
from collections.abc import Iterable
from operator import attrgetter

_BY_TICKET = attrgetter("ticket")


class Waiter:
    """A thread or a task that can be woken from any thread."""

    def __init__(self, ticket: int, loop: asyncio.AbstractEventLoop | None) -> None:
        self.ticket = ticket
        self.arrived_at = time.monotonic()
        self.line: Line | None = None
        self._loop = loop
        self._thread_event = threading.Event()
        self._task_event = asyncio.Event()

    @property
    def is_gone(self) -> bool:
        return self._loop is not None and self._loop.is_closed()

    def wake(self) -> None:
        if self._loop is None:
            self._thread_event.set()
        else:
            with contextlib.suppress(RuntimeError):  # The loop has closed.
                self._loop.call_soon_threadsafe(self._task_event.set)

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


class Line:
    """The waiters at one cap. Only the first asks the store, so waking grows linearly."""

    def __init__(self, lines: "Lines", budget: str, cap: int) -> None:
        self.lines = lines
        self.budget = budget
        self.cap = cap
        self.waiters: list[Waiter] = []
        self.moved_at = 0.0  # When a call in this budget last ended.
        self.last_balance: tuple[int, int] | None = None

    def is_led_by(self, waiter: Waiter) -> bool:
        with self.lines.lock:
            self._drop_gone()
            return self.waiters[0] is waiter

    def wake_first(self) -> None:
        self._drop_gone()
        if self.waiters:
            self.waiters[0].wake()

    def _drop_gone(self) -> None:
        while self.waiters and self.waiters[0].is_gone:
            self.waiters.pop(0).line = None


class Lines:
    """The lines of one store in this process."""

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.by_budget: dict[str, dict[int, Line]] = {}

    def exists(self, budget: str, cap: int) -> bool:
        return cap in self.by_budget.get(budget, ())

    def join(self, waiter: Waiter, budget: str, cap: int) -> Line:
        with self.lock:
            by_cap = self.by_budget.setdefault(budget, {})
            line = by_cap.get(cap) or by_cap.setdefault(cap, Line(self, budget, cap))
            bisect.insort(line.waiters, waiter, key=_BY_TICKET)
            waiter.line = line
            return line

    def leave(self, waiter: Waiter, line: Line) -> None:
        with self.lock:
            if waiter.line is not line:
                return
            waiter.line = None
            place = bisect.bisect_left(line.waiters, waiter.ticket, key=_BY_TICKET)
            del line.waiters[place]
            if place == 0:
                line.wake_first()
            if not line.waiters:
                del self.by_budget[line.budget][line.cap]
                if not self.by_budget[line.budget]:
                    del self.by_budget[line.budget]

    def wake(self, budgets: Iterable[str]) -> None:
        """Tell the first waiters that money has moved in these budgets."""
        with self.lock:
            for budget in budgets:
                for line in list(self.by_budget.get(budget, {}).values()):
                    line.moved_at = time.monotonic()
                    line.wake_first()
