"""The client of a store that is slow, can fail, and outlives this process."""

import asyncio
import os
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import suppress
from functools import cache, partial
from multiprocessing.util import Finalize
from typing import Any
from weakref import WeakKeyDictionary, WeakValueDictionary, ref

from .._values.errors import StoreUnavailableError
from .._values.warn import logger
from ..stores._contract import Store
from ..stores._errors import no_answer, unavailable
from ..stores._threads import Workers, result_within
from ..stores._types import Account, Balance, Entry, Limit, Outcome, Write
from . import writer
from .client import OnLate, OpenCall, StoreClient, T
from .queues import WaitQueues
from .writer import Job, Writer

LOOP_SECONDS = 0.05  # How long a callback that cannot await may hold up an event loop.
BUSY_SECONDS = 0.02  # The same for a settle, while this process has other calls open.
PASS_SECONDS = 0.01  # Once one pass of a loop has waited this long, its other settles do not wait.
THREADS = 128  # For async callers. With a far store, this many calls share a round trip.
MOST_OWED = 50_000

_GRACE_SECONDS = 0.05  # After the timeout, for the store's own error, which says more than ours.

_clients: WeakValueDictionary[Store, "SharedClient"] = WeakValueDictionary()
_clients_lock = threading.RLock()

# By the store's identity: clients that differ only in timeout or credentials share these.
_queues: WeakValueDictionary[str, WaitQueues] = WeakValueDictionary()
_listeners: WeakValueDictionary[str, WeakValueDictionary[str, Any]] = WeakValueDictionary()


def client_for(store: Store, timeout: float) -> "SharedClient":
    """One client for each store, so that all its trackers share what is owed to it."""
    with _clients_lock:
        return _clients.get(store) or _clients.setdefault(store, SharedClient(store, timeout))


class SharedClient(StoreClient):
    """Hands work to the store's `Writer`, and decides how long each caller waits for it."""

    is_shared = True
    poll_seconds = 0.05

    def __init__(self, store: Store, timeout: float) -> None:
        self._timeout = timeout
        self._inherited: set[str] = set()  # The holds that were open when this process forked off.
        super().__init__(store)
        self.listeners = _listeners.setdefault(self.identity, WeakValueDictionary())

    def _start_in_this_process(self) -> None:
        super()._start_in_this_process()
        self.queues = _queues.setdefault(self.identity, self.queues)
        self._writer = Writer(self._books, self)
        # Our own threads: waiting on the store must not fill the loop's default executor.
        self._workers = Workers("cost-store", THREADS, patience=0.015)
        # By event loop: the seconds that we have held it up in its present pass.
        self._waited: WeakKeyDictionary[object, float] = WeakKeyDictionary()
        self._timed_out_at = 0.0

    def is_down(self, root: str) -> bool:
        return root in self._writer.down

    def last_failure(self, root: str) -> StoreUnavailableError | None:
        message = self._writer.down.get(root)
        return self._error(message) if message else None

    @property
    def owes_too_much(self) -> bool:
        return len(self._writer.owed) >= MOST_OWED

    def reserve(
        self, hold: Entry, limits: Sequence[Limit], call: OpenCall
    ) -> tuple[bool, list[Balance]]:
        if hold.estimate:
            estimate = (
                hold.estimate()
            )  # Here, as it may run a user's tokenizer or pricing function.
            hold.estimate = lambda: estimate
        job = Job(hold.root, Write(hold.root, hold, limits, writer.LEASE_SECONDS))
        try:
            verdict, balances = self._ask(job)
        except StoreUnavailableError:
            if job.may_be_sent:  # The store may have taken it, and its answer been lost.
                self.settle(Write(hold.root, hold.settled(None)))
            raise
        if verdict == "done":
            self.open_calls[hold.id] = (hold.root, ref(call))
            if not self._writer.daemon.is_running:
                self._writer.daemon.wake()
        return verdict == "done", balances

    def settle(self, write: Write, on_late: OnLate | None = None) -> list[Balance] | None:
        job = self._owe(write, on_late)
        if job is None:
            return None
        loop = asyncio._get_running_loop()
        try:
            if loop is None:
                with suppress(TimeoutError):
                    result_within(job.future, self._timeout + _GRACE_SECONDS)
            elif self._waited.get(loop, 0) < PASS_SECONDS and not self._is_behind(job):
                seconds = BUSY_SECONDS if self.open_calls else LOOP_SECONDS
                self._wait_briefly(loop, job.future, seconds)
        except BaseException:
            self._leave(job)
            raise
        return self._balances_if_landed(job, write)

    async def asettle(self, write: Write, on_late: OnLate | None = None) -> list[Balance] | None:
        job = self._owe(write, on_late)
        if job is None:
            return None
        try:
            landing = asyncio.wrap_future(job.future)
            await asyncio.wait([landing], timeout=self._timeout + _GRACE_SECONDS)
        except BaseException:
            self._leave(job)
            raise
        return self._balances_if_landed(job, write)

    def read(self, root: str, accounts: Sequence[Account]) -> list[Balance]:
        return self._ask(Job(root, accounts=accounts)).balances

    def flush(self, root: str) -> None:
        if self._writer.has_work:
            self.read(root, ())

    def live_calls(self) -> list[OpenCall]:
        """Those of every client of this store."""
        with _clients_lock:
            peers = [each for each in _clients.values() if each.identity == self.identity]
        return [call for peer in peers for call in StoreClient.live_calls(peer)]

    def briefly(self, work: Callable[[], T]) -> T | None:
        loop = asyncio._get_running_loop()
        if loop is None:
            return work()
        job = self._workers.submit(work)
        try:
            return self._wait_briefly(loop, job, LOOP_SECONDS)
        finally:
            job.cancel()  # Otherwise jobs would pile up while the store does not answer.

    def note_progress(self, hold: Entry) -> None:
        pass  # The writer renews leases.

    async def run(self, work: Callable[[], T], undo: Callable[[], object] | None = None) -> T:
        _flush_at_exit(os.getpid())
        queued_at = time.monotonic() if undo else None
        job = self._workers.submit(partial(self._unless_timed_out, work, queued_at))
        try:
            # Work that has no `undo` is a settle, and must go on without its caller.
            return await asyncio.shield(asyncio.wrap_future(job))
        except asyncio.CancelledError:
            if undo and not job.cancel():
                job.add_done_callback(lambda _: undo())
            raise

    def close(self) -> None:
        try:
            self._flush_all()
        finally:
            self._store.close()

    def _ask(self, job: Job) -> Outcome:
        if self._writer.daemon.is_this_thread:
            # The garbage collector can end a stream, and so use the store, on any thread.
            raise unavailable(self.identity, "this thread is in the middle of another transaction")
        return self._outcome_of(self._writer.ask(job), self._timeout + _GRACE_SECONDS)

    def _outcome_of(self, job: Job, seconds: float) -> Outcome:
        try:
            with suppress(TimeoutError):
                result_within(job.future, max(seconds, 0))
        finally:
            result = job.stop_waiting()
        if isinstance(result, Outcome):
            return result
        cause = result or unavailable(self.identity, no_answer(self._timeout))
        raise self._error(str(cause)) from cause.__cause__

    def _error(self, message: str) -> StoreUnavailableError:
        if self.owes_too_much:
            message += f" {MOST_OWED:,} costs are waiting for it, so no more are taken on."
        return StoreUnavailableError(message)

    def _owe(self, write: Write, on_late: OnLate | None) -> Job | None:
        """Queue a settle. Returns its job, if the caller is to wait for that."""
        entry = write.entry
        if entry and entry.id in self._inherited:
            # Opened before a fork: settling here would make the store ignore the parent's cost.
            return None
        _flush_at_exit(os.getpid())
        was_open = entry and self.open_calls.pop(entry.id, None)
        # A call that gave up while its reserve was under way need not wait for the store again.
        is_unconfirmed_release = entry and not (entry.charge or was_open)
        job = Job(write.root, write, on_late=partial(self._landed_late, write, on_late))
        if is_unconfirmed_release or self.is_down(write.root) or self._writer.daemon.is_this_thread:
            job.future.cancel()
        self._writer.owe(job)
        return None if job.future.cancelled() else job

    def _is_behind(self, job: Job) -> bool:
        """Whether an earlier settle was not waited for. A slow store holds up a loop only once."""
        earliest = job
        with suppress(RuntimeError):  # Another thread has just changed the queue.
            earliest = next(iter(self._writer.owed), job)
        return earliest is not job and earliest.root == job.root and earliest.future.done()

    def _balances_if_landed(self, job: Job, write: Write) -> list[Balance] | None:
        result = job.stop_waiting()
        if not isinstance(result, Outcome):
            return None
        self._wake_waiters(write)
        return result.balances

    def _leave(self, job: Job) -> None:
        """For a caller that is interrupted. Its settle goes on, or has just landed."""
        result = job.stop_waiting()
        if isinstance(result, Outcome) and job.on_late:
            job.on_late(result.balances)

    def _landed_late(self, write: Write, on_late: OnLate | None, balances: list[Balance]) -> None:
        self._wake_waiters(write)
        if on_late:
            on_late(balances)

    def _unless_timed_out(self, work: Callable[[], T], queued_at: float | None) -> T:
        """Do the work, unless other work timed out while this was queued.

        Otherwise each of a long queue of calls would wait out a timeout of its own.
        """
        if queued_at and self._timed_out_at > max(queued_at, self._writer.answered_at):
            raise unavailable(self.identity, no_answer(self._timeout))
        began = time.monotonic()
        try:
            return work()
        finally:
            now = time.monotonic()
            if now - max(began, self._writer.answered_at) >= self._timeout:
                self._timed_out_at = now

    def _wait_briefly(
        self, loop: asyncio.AbstractEventLoop, job: Future[T], seconds: float
    ) -> T | None:
        began = time.monotonic()
        try:
            return result_within(job, seconds)
        except TimeoutError:
            return None
        finally:
            if loop not in self._waited:
                loop.call_soon(self._waited.pop, loop, None)
            self._waited[loop] = self._waited.get(loop, 0) + time.monotonic() - began

    def _flush_all(self) -> None:
        """Try every tree, for as long as costs are landing. The writer also ends its step."""
        owed = self._writer.owed
        while owed or self._writer.daemon.is_running:
            before = owed.copy()
            jobs = [self._writer.ask(Job(root)) for root in {job.root for job in before} or {""}]
            deadline = time.monotonic() + self._timeout + _GRACE_SECONDS
            failure = None
            for job in jobs:
                try:
                    self._outcome_of(job, deadline - time.monotonic())
                except StoreUnavailableError as error:
                    failure = error
            if not (failure and before):
                return
            if all(job in owed for job in before):
                raise failure


@cache
def _flush_at_exit(pid: int) -> None:
    """Registers once in each process, which is all that `pid` is for."""
    # Unlike atexit's callbacks, these also run when a worker of multiprocessing ends.
    Finalize(None, _flush_every_client, exitpriority=1)


def _flush_every_client() -> None:
    for client in list(_clients.values()):
        try:
            client._workers.wait_until_idle(client._timeout)
            client._flush_all()
        except StoreUnavailableError as error:
            entries = [job.write.entry for job in client._writer.owed.copy() if job.write]
            if lost := sum(1 for entry in entries if entry and entry.charge):
                logger.error("The costs of %d calls were not stored before exit. %s", lost, error)


def _after_fork() -> None:
    # The parent's threads, open calls and owed settles are not the child's.
    _queues.clear()
    for client in list(_clients.values()):
        client._inherited.update(client.open_calls)
        client._start_in_this_process()
    _clients_lock.release()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_clients_lock.acquire,
        after_in_parent=_clients_lock.release,
        after_in_child=_after_fork,
    )
