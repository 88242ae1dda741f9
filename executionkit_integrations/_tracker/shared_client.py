"""The client of a store that is slow, can fail, and outlives this process."""

import asyncio
import os
import threading
import time
from collections.abc import Callable, Sequence
from functools import cache, partial
from multiprocessing.util import Finalize
from weakref import WeakKeyDictionary, WeakValueDictionary, ref

from .._values.errors import StoreUnavailableError
from .._values.warn import logger
from ..stores._contract import Store
from ..stores._errors import no_answer, unavailable
from ..stores._threads import result_within
from ..stores._types import Account, Balance, Entry, Limit, Outcome, Write
from . import writer
from .client import OnLanding, OpenCall, OpenCalls, StoreClient, T, process
from .threads import pool
from .waits import Wait, Work, run_sync
from .writer import Job, Writer

LOOP_SECONDS = 0.05  # How long settles by sync code may hold up one pass of an event loop.
MOST_OWED = 50_000

_GRACE_SECONDS = 0.05  # After the timeout, for the store's own error, which says more than ours.
_EXIT_SECONDS = 30.0  # How long a process that exits waits for callbacks.

_clients: WeakValueDictionary[Store, "SharedClient"] = WeakValueDictionary()
_clients_lock = threading.RLock()


def client_for(store: Store, timeout: float) -> "SharedClient":
    """One client for each store, so that all its trackers share what is owed to it."""
    with _clients_lock:
        return _clients.get(store) or _clients.setdefault(store, SharedClient(store, timeout))


class SharedClient(StoreClient):
    """Hands work to the store's `Writer`, and decides how long each caller waits for it."""

    is_shared = True
    poll_seconds = 0.05

    def __init__(self, store: Store, timeout: float) -> None:
        super().__init__(store)
        self._timeout = timeout
        self._inherited: set[str] = set()  # The holds that were open when this process forked off.
        self._start_in_this_process()

    def _start_in_this_process(self) -> None:
        """A parent's threads, open calls and owed settles are not its fork's."""
        self._process = process.name
        self._inherited.update(self._open_calls.by_hold)
        self._open_calls = OpenCalls()
        self._writer = Writer(self._books, self._open_calls)
        # By event loop: the seconds that we have held it up in its present pass.
        self._waited: WeakKeyDictionary[object, float] = WeakKeyDictionary()
        self._last_on_a_loop: ref[Job] | None = None  # The latest settle by sync code there.

    def is_down(self, root: str) -> bool:
        return root in self._writer.down

    def last_failure(self, root: str) -> StoreUnavailableError | None:
        message = self._writer.down.get(root)
        return self._error(message) if message else None

    @property
    def owes_too_much(self) -> bool:
        return len(self._writer.jobs) >= MOST_OWED

    def reserve(self, hold: Entry, limits: Sequence[Limit], call: OpenCall) -> Work[Outcome]:
        if hold.estimate:
            # Not on the writer's thread, as it may run a user's tokenizer or pricing function.
            estimate = hold.estimate()
            hold.estimate = lambda: estimate
        write = Write(hold.root, hold, limits, writer.LEASE_SECONDS)
        job = Job(hold.root, write, partial(self._note_reserve, hold, ref(call)))
        try:
            return (yield from self._ask(job))
        except StoreUnavailableError:
            if job.may_be_sent:  # The store may have taken it, and its answer been lost.
                self.settle(Write(hold.root, hold.settled(None)))
            raise

    def settle(self, write: Write, on_landing: OnLanding | None = None) -> Wait | None:
        entry = write.entry
        if entry and entry.id in self._inherited:
            # Opened before a fork: settling here would make the store ignore the parent's cost.
            return None
        was_open = entry and self._open_calls.by_hold.pop(entry.id, None)
        # A call that gave up while its reserve was under way need not wait for the store again.
        has_given_up = entry and not (entry.charge or was_open)
        job = Job(write.root, write, partial(self._note_settle, write, on_landing))
        self._writer.owe(job)
        _flush_at_exit(os.getpid())
        if has_given_up or self.is_down(write.root) or self._writer.daemon.is_this_thread:
            return None
        seconds = self._timeout + _GRACE_SECONDS
        return Wait(partial(self._block_for, job, seconds), partial(job.bell.alisten, seconds))

    def read(self, root: str, accounts: Sequence[Account]) -> Work[list[Balance]]:
        outcome = yield from self._ask(Job(root, accounts=accounts))
        return outcome.balances

    def note_progress(self, hold: Entry) -> None:
        pass  # The writer renews leases.

    def live_calls(self) -> list[OpenCall]:
        """Also those of this store's other clients, which differ in timeout or credentials."""
        with _clients_lock:
            peers = [each for each in _clients.values() if each.identity == self.identity]
        return [call for peer in peers for call in peer._open_calls.live().values()]

    async def off_the_loop(self, change: Callable[[], object]) -> None:
        _flush_at_exit(os.getpid())
        # Our own threads: waiting for the store must not fill the loop's default executor.
        await asyncio.shield(asyncio.wrap_future(pool().submit(change)))

    def briefly(self, work: Callable[[], T]) -> T | None:
        if asyncio._get_running_loop() is None:
            return work()
        future = pool().submit(work)
        try:
            return result_within(future, LOOP_SECONDS)
        except TimeoutError:
            future.cancel()  # Otherwise jobs would pile up while the store does not answer.
            return None

    def flush(self, root: str) -> None:
        if self._writer.has_work:
            run_sync(self.read(root, ()))

    def close(self) -> None:
        try:
            self._flush_all()
        finally:
            self._books.store.close()

    def _ask(self, job: Job, since: float | None = None) -> Work[Outcome]:
        """Wait for a job until the store has been silent for the timeout.

        So the last of a crowd is not refused just because the store has much to do.
        """
        if self._writer.daemon.is_this_thread:
            # The garbage collector can end a stream, and so use the store, on any thread.
            raise unavailable(self.identity, "this thread is in the middle of another transaction")
        since = since or time.monotonic()
        _flush_at_exit(os.getpid())
        try:
            self._writer.ask(job)
            while job.result is None:
                deadline = max(since, self._writer.answered_at) + self._timeout + _GRACE_SECONDS
                seconds = deadline - time.monotonic()
                if seconds <= 0:
                    break
                yield job.bell.wait(seconds)
        finally:
            self._writer.withdraw(job)
        result = job.result
        if isinstance(result, Outcome):
            return result
        cause = result or unavailable(self.identity, no_answer(self._timeout))
        raise self._error(str(cause)) from cause.__cause__

    def _error(self, message: str) -> StoreUnavailableError:
        if self.owes_too_much:
            message += f" {MOST_OWED:,} costs are waiting for it, so no more are taken on."
        return StoreUnavailableError(message)

    def _block_for(self, settle: Job, seconds: float) -> None:
        """On an event loop the wait is short, and a slow store holds the loop up only once."""
        loop = asyncio._get_running_loop()
        if loop is None:
            settle.bell.listen(seconds)
            return
        earlier = self._last_on_a_loop and self._last_on_a_loop()
        self._last_on_a_loop = ref(settle)
        if earlier and earlier.result is None:
            return
        if loop not in self._waited:
            self._waited[loop] = 0
            loop.call_soon(self._waited.pop, loop, None)
        began = time.monotonic()
        settle.bell.listen(max(LOOP_SECONDS - self._waited[loop], 0))
        self._waited[loop] += time.monotonic() - began

    def _flush_all(self) -> None:
        """Try every tree that is owed something, and let the writer end its step."""
        roots = {job.root for job in self._writer.jobs.copy() if job.write}
        if not (roots or self._writer.daemon.is_running):
            return
        began, failure = time.monotonic(), None
        for root in roots or {""}:
            try:
                run_sync(self._ask(Job(root), since=began))
            except StoreUnavailableError as error:
                failure = error
        if failure and roots:
            raise failure


@cache
def _flush_at_exit(pid: int) -> None:
    """Registers once in each process, which is all that `pid` is for."""
    # Unlike atexit's callbacks, these also run when a worker of multiprocessing ends.
    Finalize(None, _flush_every_client, exitpriority=1)


def _flush_every_client() -> None:
    for client in list(_clients.values()):
        try:
            client._flush_all()
        except StoreUnavailableError as error:
            entries = [job.write.entry for job in client._writer.jobs.copy() if job.write]
            if lost := sum(1 for entry in entries if entry and entry.charge):
                logger.error("The costs of %d calls were not stored before exit. %s", lost, error)
    pool().wait_until_idle(_EXIT_SECONDS)  # Last, as costs that land can make alerts due.


def _after_fork() -> None:
    for client in list(_clients.values()):
        client._start_in_this_process()
    _clients_lock.release()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_clients_lock.acquire,
        after_in_parent=_clients_lock.release,
        after_in_child=_after_fork,
    )
