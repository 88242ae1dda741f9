"""The one thread that talks to a shared store for this process's calls."""

import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field

from .._books.books import Books
from .._values.errors import StoreUnavailableError
from .._values.warn import logger
from ..stores._types import Account, Outcome, Write
from .client import IDLE_SECONDS, OpenCalls
from .threads import Daemon
from .waits import Bell

LEASE_SECONDS = 60.0  # How long a reservation outlives its process.
RENEW_SECONDS = 15.0
RETRY_SECONDS = 0.25
_MOST_AT_ONCE = 200
_SWEEP_SECONDS = 0.05  # Between two removals of what has expired.
_MOST_SEEN = 10_000


@dataclass(eq=False)
class Job:
    """A write, or else a read of some accounts."""

    root: str
    write: Write | None = None
    on_landing: Callable[[Outcome], None] | None = None  # It runs on the writer's thread.
    accounts: Sequence[Account] = ()
    may_be_sent: bool = False
    result: Outcome | Exception | None = None  # Of the latest try.
    bell: Bell = field(default_factory=Bell)  # It rings at the first result.

    def answer(self, result: Outcome | Exception) -> None:
        is_first = self.result is None
        self.result = result
        if is_first:
            self.bell.ring()


class Writer:
    """Sends its queue in order and in batches, renews leases, and removes what has expired.

    A write stays in the queue until it *lands* in the store, or until its caller withdraws it. A
    settle is never withdrawn, so every later reserve or read of its tree sees its cost.

    Failures are kept by tree, because a store can fail for one alone: a node of a cluster is
    down, or that tree's keys have a newer format.

    The queue takes no lock, so that a finalizer may add to it at any point.
    """

    def __init__(self, books: Books, open_calls: OpenCalls) -> None:
        self.jobs: dict[Job, None] = {}
        self.down: dict[str, str] = {}  # By root: why its last write failed.
        self.answered_at = 0.0
        self.daemon = Daemon("cost-writer", self._step)
        self._books = books
        self._open_calls = open_calls
        self._retry_at: dict[str, float] = {}  # By root, for trees that are down.
        self._renew_at = time.monotonic() + RENEW_SECONDS
        self._unrenewed: dict[str, list[str]] = {}  # By root: the ids of open entries.
        self._sweep_at = 0.0
        self._seen: set[tuple[str, int]] = set()  # Trees, each with an hour in which it had a cost.
        self._unswept: dict[str, int] = {}  # By root: the hour by which things have expired.

    @property
    def has_work(self) -> bool:
        """Whether it is yet to change what a report would show."""
        return bool(self.jobs or self._unswept)

    def owe(self, job: Job) -> None:
        """Queue a job that can wait for its tree's next retry."""
        self.jobs[job] = None
        if job.root not in self.down or not self.daemon.is_running:
            self.daemon.wake()

    def ask(self, job: Job) -> None:
        """Queue a job, and try its tree at once."""
        self.jobs[job] = None
        self._retry_at.pop(job.root, None)
        self.daemon.wake()

    def withdraw(self, job: Job) -> None:
        """From now on, `may_be_sent` is True if the store can ever get this job."""
        self.jobs.pop(job, None)

    def _step(self) -> float | None:
        try:
            batch = self._next_batch()
            self._write([job for job in batch if job.write])
            self._read([job for job in batch if not job.write and job.result is None])
            self._renew_one_tree()
            self._sweep_if_due()
        except Exception:
            logger.exception("A cost could not be stored.")
            return RETRY_SECONDS
        if self._unrenewed or (batch and self.jobs):
            return 0
        if self._unswept:
            return _SWEEP_SECONDS
        return RETRY_SECONDS if self.jobs or self._open_calls.by_hold else None

    def _next_batch(self) -> list[Job]:
        now = time.monotonic()
        skipped = {root for root, retry_at in self._retry_at.copy().items() if now < retry_at}
        batch: list[Job] = []
        for job in self.jobs.copy():
            if job.root in skipped:
                continue
            job.may_be_sent = True  # Before the next line, as a caller withdraws and then reads it.
            if job in self.jobs:
                batch.append(job)
            if job.root in self.down and job.write:
                skipped.add(job.root)  # One is enough to learn whether the store is back.
            if len(batch) == _MOST_AT_ONCE:
                break
        return batch

    def _write(self, jobs: list[Job]) -> None:
        if not jobs:
            return
        results: Sequence[Outcome | StoreUnavailableError]
        try:
            results = self._books.write_all([job.write for job in jobs if job.write])
        except StoreUnavailableError as error:
            results = [error] * len(jobs)
        except Exception as error:
            self._drop_the_bad_write(jobs, error)
            return
        failures = {}
        for job, result in zip(jobs, results, strict=True):
            if isinstance(result, StoreUnavailableError):
                failures[job.root] = result
            else:
                self._land(job, result)
        for root, failure in failures.items():
            self._fail(root, failure)

    def _drop_the_bad_write(self, jobs: list[Job], error: Exception) -> None:
        """No retry can store one of these, which would block its tree. So send each alone."""
        if len(jobs) == 1:
            logger.error("A cost could not be stored.", exc_info=error)
            self._end(jobs[0], StoreUnavailableError(f"The store did not take a cost: {error}"))
            return
        for job in jobs:
            if job.root not in self.down:
                self._write([job])

    def _land(self, job: Job, outcome: Outcome) -> None:
        self.answered_at = time.monotonic()
        self.down.pop(job.root, None)
        self._retry_at.pop(job.root, None)
        entry = job.write and job.write.entry
        if entry and entry.charge:
            self._note_cost(job.root, entry.slot.hour)
        try:
            if job.on_landing:
                job.on_landing(outcome)
        finally:
            self._end(job, outcome)

    def _end(self, job: Job, result: Outcome | Exception) -> None:
        self.jobs.pop(job, None)
        job.answer(result)

    def _fail(self, root: str, error: StoreUnavailableError) -> None:
        """Tell all who wait for this tree, so that none waits out a timeout of its own."""
        self._retry_at[root] = time.monotonic() + RETRY_SECONDS
        if root not in self.down:
            self.down[root] = str(error)
            logger.warning("%s Costs are kept in this process until it is back.", error)
        for job in self.jobs.copy():
            if job.root == root and job.write:
                job.answer(error)
            elif job.root == root:
                self._end(job, error)

    def _read(self, jobs: list[Job]) -> None:
        """One round trip for each tree, however many ask."""
        for root in {job.root for job in jobs}:
            readers = [job for job in jobs if job.root == root]
            accounts = list({account for job in readers for account in job.accounts})
            found = []
            try:
                if accounts:
                    found = self._books.read(root, accounts)
                    self.answered_at = time.monotonic()
            except Exception as error:
                for job in readers:
                    self._end(job, error)
                continue
            balances = dict(zip(accounts, found, strict=True))
            for job in readers:
                self._end(job, Outcome("done", [balances[each] for each in job.accounts]))

    def _renew_one_tree(self) -> None:
        """So that calls go on between trees. A failure here does not mark a tree as down."""
        if not self._unrenewed and time.monotonic() >= self._renew_at:
            self._renew_at = time.monotonic() + RENEW_SECONDS
            # The last lease that a call gets ends once it has been idle for IDLE_SECONDS.
            self._unrenewed = self._open_calls.holds_active_within(IDLE_SECONDS - LEASE_SECONDS)
        if self._unrenewed:
            root, hold_ids = self._unrenewed.popitem()
            try:
                self._books.renew(root, hold_ids, LEASE_SECONDS)
            except StoreUnavailableError:
                self._renew_at = min(self._renew_at, time.monotonic() + RETRY_SECONDS)

    def _note_cost(self, root: str, hour: int) -> None:
        """Things expire on the hour, so each tree is swept with its first cost of an hour."""
        if len(self._seen) > _MOST_SEEN:
            self._seen.clear()
        if (root, hour) not in self._seen:
            self._seen.add((root, hour))
            self._unswept[root] = hour

    def _sweep_if_due(self) -> None:
        if not self._unswept or time.monotonic() < self._sweep_at:
            return
        with suppress(StoreUnavailableError):  # The next hour will do.
            if self._books.store.drop_expired(self._unswept, max(self._unswept.values())):
                self._sweep_at = time.monotonic() + _SWEEP_SECONDS
                return
        self._unswept = {}
