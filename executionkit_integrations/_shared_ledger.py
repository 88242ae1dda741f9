"""The ledger of a store that is slow, can fail, and outlives this process."""

import asyncio
import atexit
import contextlib
import os
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any
from weakref import WeakValueDictionary

from ._errors import StoreUnavailableError
from ._ledger import IDLE_SECONDS, Ledger, OpenCall, Settlement, T
from ._warn import logger
from .stores._base import Balance, Hold, Limit, Store

LEASE_SECONDS = 60.0  # How long a reservation outlives its process.
LOOP_SECONDS = 0.05  # How long a callback that cannot await may hold up an event loop.
RETRY_SECONDS = 0.25
_MOST_OWED_RELEASES = 10_000

_ledgers: WeakValueDictionary[tuple[str, float], "SharedLedger"] = WeakValueDictionary()


def ledger_for(store: Store, timeout: float) -> "SharedLedger":
    """One ledger for each store, so that all its trackers share the lines of waiters."""
    key = (store.identity, timeout)
    return _ledgers.get(key) or _ledgers.setdefault(key, SharedLedger(store, timeout))


class SharedLedger(Ledger):
    is_shared = True
    poll_seconds = 0.05

    def __init__(self, store: Store, timeout: float) -> None:
        self._timeout = timeout
        super().__init__(store)

    def _start_in_this_process(self) -> None:
        super()._start_in_this_process()
        # Our own threads: waiting on the store must not fill the loop's default executor.
        self._workers = ThreadPoolExecutor(4, thread_name_prefix="cost-store")
        self._owed: deque[Settlement] = deque()
        self._keeper_lock = threading.RLock()
        self._has_keeper = False
        self._inside = threading.local()
        self._answered_at = 0.0

    def reserve(
        self, root: str, hold: Hold, limits: Sequence[Limit], call: OpenCall
    ) -> tuple[bool, list[Balance]]:
        try:
            with self._using_store():
                result = self._store.reserve(root, hold, limits, LEASE_SECONDS)
        except BaseException:
            # The store may have taken the hold before its answer was lost.
            if len(self._owed) < _MOST_OWED_RELEASES:
                self._owe(Settlement(root, hold.id, [key for key, _ in hold.amounts], None))
            raise
        if result[0]:
            self.open_calls[hold.id] = (root, call)
            self._start_keeper()
        return result

    def settle(self, settlement: Settlement) -> list[int] | None:
        on_loop = asyncio._get_running_loop() is not None
        # The garbage collector can end a stream while this thread is inside a transaction.
        if getattr(self._inside, "store", False) or (on_loop and self._owed):
            self._owe(settlement)
            return None
        self.open_calls.pop(settlement.hold_id, None)
        return self.briefly(lambda: self._land_or_owe(settlement))

    def briefly(self, work: Callable[[], T]) -> T | None:
        if asyncio._get_running_loop() is None:
            return work()
        try:
            job = self._workers.submit(work)
        except RuntimeError:  # The interpreter is shutting down.
            return work()
        try:
            return job.result(LOOP_SECONDS)
        except TimeoutError:
            return None

    def note_progress(self, root: str, hold_id: str) -> None:
        pass  # The keeper renews leases.

    async def run(self, work: Callable[[], T], undo: Callable[[], object] | None = None) -> T:
        began = time.monotonic()
        job = self._workers.submit(work)
        result = asyncio.wrap_future(job)
        try:
            while not result.done():
                # A long queue is no fault while the store answers.
                left = max(began, self._answered_at) + self._timeout - time.monotonic()
                if left <= 0 and undo and job.cancel():
                    raise StoreUnavailableError(
                        f"The store {self.identity} gave no answer in {self._timeout:g} s."
                    )
                await asyncio.wait([result], timeout=max(left, RETRY_SECONDS))
            return result.result()
        except asyncio.CancelledError:
            result.add_done_callback(lambda done: done.cancelled() or done.exception())
            if undo and not job.cancel():
                job.add_done_callback(lambda _: undo())
            raise

    def flush(self) -> None:
        while True:
            try:
                settlement = self._owed[0]
            except IndexError:
                return
            # Two threads may land the same settle; the store counts it once.
            self._land(settlement)
            with contextlib.suppress(ValueError):
                self._owed.remove(settlement)

    def close(self) -> None:
        try:
            self.flush()
        finally:
            self._store.close()

    def __reduce__(self) -> tuple[Any, ...]:
        return ledger_for, (self._store, self._timeout)

    @contextlib.contextmanager
    def _using_store(self) -> Iterator[None]:
        self._inside.store = True
        try:
            yield
        except StoreUnavailableError:
            self.is_down = True
            raise
        finally:
            self._inside.store = False
        self.is_down = False
        self._answered_at = time.monotonic()

    def _land(self, settlement: Settlement) -> list[int]:
        root, hold_id, budgets, entry, watch, then = settlement
        with self._using_store():
            spent = self._store.settle(root, hold_id, entry, watch)
        self.open_calls.pop(hold_id, None)
        self.lines.wake(budgets)
        if then:
            then(spent)
        return spent

    def _land_or_owe(self, settlement: Settlement) -> list[int] | None:
        try:
            return self._land(settlement)
        except BaseException as error:
            self._owe(settlement)
            if not isinstance(error, StoreUnavailableError):
                raise
            logger.warning("A cost is not stored yet and will be retried. %s", error)
            return None

    def _owe(self, settlement: Settlement) -> None:
        self.open_calls.pop(settlement.hold_id, None)
        self._owed.append(settlement)
        self._start_keeper()

    def _start_keeper(self) -> None:
        with self._keeper_lock:
            if not self._has_keeper:
                self._has_keeper = True
                with contextlib.suppress(RuntimeError):  # The interpreter is shutting down.
                    threading.Thread(target=self._keep, name="cost-keeper", daemon=True).start()

    def _keep(self) -> None:
        """Retry owed settles and renew leases, for as long as there are any."""
        renewed_at = time.monotonic()
        while True:
            time.sleep(RETRY_SECONDS)
            with self._keeper_lock:
                if not self._owed and not self.open_calls:
                    self._has_keeper = False
                    return
            with contextlib.suppress(StoreUnavailableError):
                if time.monotonic() - renewed_at >= LEASE_SECONDS / 4:
                    self._renew()
                    renewed_at = time.monotonic()
            with contextlib.suppress(StoreUnavailableError):
                self.flush()

    def _renew(self) -> None:
        self.live_calls()
        oldest = time.monotonic() - (IDLE_SECONDS - LEASE_SECONDS)
        by_root: dict[str, list[str]] = {}
        for hold_id, (root, call) in self.open_calls.copy().items():
            if call.progress_at > oldest:
                by_root.setdefault(root, []).append(hold_id)
        for root, hold_ids in by_root.items():
            with self._using_store():
                self._store.renew(root, hold_ids, LEASE_SECONDS)


def _after_fork() -> None:
    # The parent's threads, open calls and owed settles are not the child's.
    for ledger in list(_ledgers.values()):
        ledger._start_in_this_process()


@atexit.register
def _flush_all() -> None:
    for ledger in list(_ledgers.values()):
        try:
            ledger.flush()
        except StoreUnavailableError as error:
            if lost := sum(1 for owed in list(ledger._owed) if owed.entry):
                logger.error("%d costs were not stored before exit. %s", lost, error)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
