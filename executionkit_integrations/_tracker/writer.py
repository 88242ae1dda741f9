"""The one thread that talks to a shared store for this process's calls."""

import time
from collections.abc import Sequence
from concurrent.futures import Future, InvalidStateError
from dataclasses import dataclass, field

from .._books.books import Books
from .._values.errors import StoreUnavailableError
from .._values.warn import logger
from ..stores._threads import Daemon
from ..stores._types import Account, Outcome, Write
from .client import IDLE_SECONDS, OnLate, StoreClient

LEASE_SECONDS = 60.0  # How long a reservation outlives its process.
RENEW_SECONDS = 15.0
RETRY_SECONDS = 0.25
_MOST_AT_ONCE = 200
_SWEEP_SECONDS = 0.05  # Between two removals of what has expired.
_MOST_SWEPT_TREES = 10_000

Result = Outcome | StoreUnavailableError
Failures = dict[str, StoreUnavailableError]  # By root.


@dataclass(eq=False, slots=True)
class Job:
    """A write, or else a read of some accounts. A caller that stops waiting cancels `future`."""

    root: str
    write: Write | None = None
    accounts: Sequence[Account] = ()
    # For a settle that lands when its caller no longer waits: this gets the balances.
    on_late: OnLate | None = None
    future: Future[Result] = field(default_factory=Future)
    may_be_sent: bool = False

    def answer(self, result: Result) -> bool:
        """Returns whether its caller was still waiting."""
        try:
            self.future.set_result(result)
        except InvalidStateError:
            return False
        return True

    def stop_waiting(self) -> Result | None:
        return None if self.future.cancel() else self.future.result()


class Writer:
    """Sends all that is queued as one batch, retries what fails, and renews leases.

    A settle is *owed* until it *lands* in the store. A reserve or a read is only *asked*: it goes
    after all that its tree is owed, so that it sees those costs, and is dropped if that fails.

    Failures are kept by tree, because a store can fail for one alone: a node of a cluster is
    down, or that tree's keys have a newer format.
    """

    def __init__(self, books: Books, client: StoreClient) -> None:
        self.owed: dict[Job, None] = {}  # Both are in order of arrival.
        self._asked: dict[Job, None] = {}
        self.down: dict[str, str] = {}  # By root: why its last write failed.
        self.answered_at = 0.0
        self.daemon = Daemon("cost-writer", self._step)
        self._books = books
        self._client = client  # Its open calls are the ones whose leases are renewed.
        self._retry_at = self._sweep_at = 0.0
        self._renew_at = time.monotonic() + RENEW_SECONDS
        self._unrenewed: dict[str, list[str]] = {}  # By root: the ids of open entries.
        self._swept: dict[str, int] = {}  # By root: the hour of its latest cost.
        self._unswept: set[str] = set()

    @property
    def has_work(self) -> bool:
        """Whether it is yet to change what a report would show."""
        return bool(self.owed or self._unswept)

    def owe(self, job: Job) -> None:
        self.owed[job] = None
        if job.root not in self.down or not self.daemon.is_running:
            self.daemon.wake()

    def ask(self, job: Job) -> Job:
        self._asked[job] = None
        self.daemon.wake()
        return job

    def _step(self) -> float | None:
        try:
            has_sent = self._send_some()
            self._renew_one_tree()
            self._sweep_if_due()
        except Exception:
            logger.exception("A cost could not be stored.")
            return RETRY_SECONDS
        if self._unrenewed or (has_sent and (self.owed or self._asked)):
            return 0
        if self._unswept:
            return _SWEEP_SECONDS
        return RETRY_SECONDS if self.owed or self._client.open_calls else None

    def _send_some(self) -> bool:
        # Listed first, so that whatever was owed before one of them is in the list of owed jobs.
        asked = list(self._asked.copy())
        batch, behind = self._owed_to_send(asking={job.root for job in asked})
        ready = [job for job in asked if job.root not in behind][:_MOST_AT_ONCE]
        reads: dict[str, list[Job]] = {}
        for job in ready:
            del self._asked[job]
            job.may_be_sent = True  # Before the next line, as a caller cancels and then reads this.
            if job.future.cancelled():
                continue
            if job.write:
                batch.append(job)
            else:
                reads.setdefault(job.root, []).append(job)
        failures = self._write(batch) if batch else {}
        for root, jobs in reads.items():
            self._read(root, jobs, failures.get(root))
        return bool(batch or ready)

    def _owed_to_send(self, asking: set[str]) -> tuple[list[Job], set[str]]:
        """Also gives the trees that may be owed more than these."""
        is_retry_due = time.monotonic() >= self._retry_at
        batch: list[Job] = []
        behind: set[str] = set()
        for job in self.owed.copy():
            if job.root in behind or len(batch) == _MOST_AT_ONCE:
                behind.add(job.root)
            elif job.root in self.down:
                behind.add(job.root)  # One is enough to learn whether the store is back.
                if is_retry_due or job.root in asking:
                    batch.append(job)
            else:
                batch.append(job)
        return batch, behind

    def _write(self, batch: Sequence[Job]) -> Failures:
        results: Sequence[Result]
        try:
            results = self._books.write_all([job.write for job in batch if job.write])
        except StoreUnavailableError as error:
            results = [error] * len(batch)
        except Exception as error:
            return (
                self._write_one_by_one(batch) if len(batch) > 1 else self._give_up(batch[0], error)
            )
        failures = {}
        for job, result in zip(batch, results, strict=True):
            if isinstance(result, StoreUnavailableError):
                failures[job.root] = result
            else:
                self._land(job, result)
        for root, failure in failures.items():
            self._fail(root, failure)
        for job in batch:
            if job.root in failures:
                job.answer(failures[job.root])
        return failures

    def _write_one_by_one(self, batch: Sequence[Job]) -> Failures:
        failures: Failures = {}
        for job in batch:
            if job.root in failures:
                job.answer(failures[job.root])
            else:
                failures |= self._write([job])
        return failures

    def _give_up(self, job: Job, error: Exception) -> Failures:
        """No retry can store this write, which would block its tree."""
        logger.error("A cost could not be stored.", exc_info=error)
        self.owed.pop(job, None)
        job.answer(StoreUnavailableError(f"The store did not take a call's figures: {error}"))
        return {}

    def _land(self, job: Job, outcome: Outcome) -> None:
        self.answered_at = time.monotonic()
        self.down.pop(job.root, None)
        self.owed.pop(job, None)
        entry = job.write and job.write.entry
        if entry and entry.charge and self._swept.get(job.root) != entry.slot.hour:
            self._swept[job.root] = entry.slot.hour
            self._unswept.add(job.root)
        if not job.answer(outcome) and job.on_late:
            job.on_late(outcome.balances)

    def _fail(self, root: str, error: StoreUnavailableError) -> None:
        """Tell all who wait for this tree, so that none waits out a timeout of its own."""
        self._retry_at = time.monotonic() + RETRY_SECONDS
        if root not in self.down:
            self.down[root] = str(error)
            logger.warning("%s Costs are kept in this process until it is back.", error)
            for job in self.owed.copy():
                if job.root == root:
                    job.answer(error)
        for job in self._asked.copy():
            if job.root == root:
                del self._asked[job]
                job.answer(error)

    def _read(self, root: str, jobs: list[Job], failure: StoreUnavailableError | None) -> None:
        accounts = list({account for job in jobs for account in job.accounts})
        balances = {}
        if accounts and not failure:
            try:
                balances = dict(zip(accounts, self._books.read(root, accounts), strict=True))
                self.answered_at = time.monotonic()
            except StoreUnavailableError as error:
                failure = error
        for job in jobs:
            job.answer(failure or Outcome("done", [balances[each] for each in job.accounts]))

    def _renew_one_tree(self) -> None:
        """So that calls go on between trees. A failure here does not mark a tree as down."""
        if not self._unrenewed and time.monotonic() >= self._renew_at:
            self._unrenewed = self._ids_to_renew()
            self._renew_at = time.monotonic() + RENEW_SECONDS
        if self._unrenewed:
            root, entry_ids = self._unrenewed.popitem()
            try:
                self._books.renew(root, entry_ids, LEASE_SECONDS)
            except StoreUnavailableError:
                self._renew_at = min(self._renew_at, time.monotonic() + RETRY_SECONDS)

    def _ids_to_renew(self) -> dict[str, list[str]]:
        StoreClient.live_calls(self._client)  # This drops the calls that have lapsed.
        oldest = time.monotonic() - (IDLE_SECONDS - LEASE_SECONDS)
        by_root: dict[str, list[str]] = {}
        for hold_id, (root, reference) in self._client.open_calls.copy().items():
            call = reference()
            if call and call.progress_at > oldest:
                by_root.setdefault(root, []).append(hold_id)
        return by_root

    def _sweep_if_due(self) -> None:
        """Things expire on the hour, so each tree is swept with its first cost of an hour."""
        if not self._unswept or time.monotonic() < self._sweep_at:
            return
        now = max(self._swept[root] for root in self._unswept)
        try:
            has_more = self._books.store.drop_expired(self._unswept, now)
        except StoreUnavailableError:
            has_more = False  # The next hour will do.
        if has_more:
            self._sweep_at = time.monotonic() + _SWEEP_SECONDS
        else:
            self._unswept = set()
            if len(self._swept) > _MOST_SWEPT_TREES:
                self._swept.clear()
