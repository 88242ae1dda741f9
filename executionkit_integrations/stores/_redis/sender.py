"""Sends writes so that each counts once, however much later it is sent again.

Redis keeps no journal, and the latest ids are not enough: others can make any number of calls
while one process waits to resend. So each request names the entries whose reply this process has
not had yet, and Redis remembers those that it has stored until a request no longer names them.
Requests are numbered, so that one that the network held up cannot be applied after that.
"""

import itertools
import os
from collections.abc import Sequence
from typing import Any

from ..._values.errors import StoreUnavailableError
from .._types import SETTLED, Outcome, Write
from .encoding import names_for, read_balances, write_fields
from .link import Link, OvertakenError
from .scripts import WRITE, Job

Result = Outcome | StoreUnavailableError


class Sender:
    """The writes of one process, from any of its threads."""

    def __init__(self, link: Link) -> None:
        self._link = link
        self._name = os.urandom(8).hex()
        self._numbers = itertools.count(1)
        self._unconfirmed: dict[str, str] = {}  # The root of each entry, by its id.

    def write(self, writes: Sequence[Write]) -> list[Result]:
        trees: dict[str, list[Write]] = {}
        for write in writes:
            trees.setdefault(write.root, []).append(write)
        # Only these could count twice: any other revision needs an earlier one to be stored.
        settled = [each.entry for each in writes if each.entry and each.entry.revision == SETTLED]
        self._unconfirmed.update((entry.id, entry.root) for entry in settled)
        try:
            jobs = [self._job(root, batch) for root, batch in trees.items()]
            results = {
                job.root: self._results(job, trees[job.root], reply)
                for job, reply in zip(jobs, self._link.try_together(jobs), strict=True)
            }
        finally:
            for entry in settled:
                if not entry.charge:  # A release is harmless, and nobody resends a credit.
                    self._unconfirmed.pop(entry.id, None)
        return [results[write.root].pop(0) for write in writes]

    def _job(self, root: str, batch: Sequence[Write]) -> Job:
        # The number is taken first, so that every request with a lower one has its ids listed.
        number = next(self._numbers)
        request = {
            "sender": self._name,
            "number": number,
            "unconfirmed": [id for id, tree in self._unconfirmed.copy().items() if tree == root],
            "writes": [write_fields(write) for write in batch],
        }
        return Job(WRITE, root, names_for(batch), request)

    def _results(self, job: Job, batch: Sequence[Write], reply: Any) -> list[Result]:
        while reply is None:
            try:
                reply = self._link.run(job)
            except OvertakenError:
                job = self._job(job.root, batch)
            except StoreUnavailableError as error:
                return [error] * len(batch)
        results: list[Result] = []
        for write, outcome in zip(batch, reply, strict=True):
            verdict, _, balances = outcome.partition(b" ")
            if write.entry and write.entry.revision == SETTLED and verdict != b"overdue":
                self._unconfirmed.pop(write.entry.id, None)
            results.append(Outcome(verdict.decode(), read_balances(balances)))
        return results
