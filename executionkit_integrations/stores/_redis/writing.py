"""Sends writes so that each counts once, however much later it is sent again.

Redis keeps no journal, and the latest ids are not enough: others can make any number of calls
while one process waits to resend. So each request names the entries whose reply this process has
not had yet, and Redis remembers those that it has stored until a request no longer names them.
Requests are numbered, so that one that the network held up cannot be applied after that.
"""

import itertools
import os
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from ..._values.errors import StoreUnavailableError
from .._format import encode_entry
from .._requests import Fields, request_for
from .._types import OPEN, SETTLED, Outcome, Write
from .link import Link
from .scripts import OTHER_NAMES, WRITE, Job, period_names, read_balances, row_names, word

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
        jobs = [
            Job(WRITE, root, _names_for(batch), partial(self._request, root, batch))
            for root, batch in trees.items()
        ]
        # Only these could count twice: any other revision needs an earlier one to be stored.
        settled = [each.entry for each in writes if each.entry and each.entry.revision == SETTLED]
        self._unconfirmed.update((entry.id, entry.root) for entry in settled)
        try:
            replies = dict(zip(trees, self._link.run_all(jobs), strict=True))
        finally:
            for entry in settled:
                if not entry.charge:  # A release is harmless, and nobody resends a credit.
                    self._unconfirmed.pop(entry.id, None)
        return [self._next_result(write, replies[write.root]) for write in writes]

    def _request(self, root: str, batch: Sequence[Write]) -> Fields:
        # The number is taken first, so that every request with a lower one has its ids listed.
        return {
            "number": next(self._numbers),
            "sender": self._name,
            "unconfirmed": [id for id, tree in self._unconfirmed.copy().items() if tree == root],
            "writes": [_fields_of(write) for write in batch],
        }

    def _next_result(self, write: Write, outcomes: list[bytes] | StoreUnavailableError) -> Result:
        if isinstance(outcomes, StoreUnavailableError):
            return outcomes
        verdict, _, balances = outcomes.pop(0).partition(b" ")
        if write.entry and write.entry.revision == SETTLED and verdict != b"overdue":
            self._unconfirmed.pop(write.entry.id, None)
        return Outcome(verdict.decode(), read_balances(balances))  # type: ignore[arg-type]


def _names_for(writes: Sequence[Write]) -> list[str]:
    """The keys that these writes may touch."""
    names = []
    for write in writes:
        names += period_names(limit.period for limit in write.limits)
        entry = write.entry
        if entry and entry.revision == OPEN:
            continue
        names += OTHER_NAMES
        if entry:
            day, _, periods = entry.slot
            kind = "credits" if entry.credit else "totals"
            names += [f"steps:{day}", *row_names([day]), *(f"{kind}:{each}" for each in periods)]
    return list(dict.fromkeys(names))


def _fields_of(write: Write) -> Fields:
    request, entry = request_for(write, word), write.entry
    if entry and entry.revision == OPEN:
        # Only a journal needs the details.
        estimate = entry.estimate and replace(entry.estimate(), details=None)
        request["record"] = encode_entry(entry.settled(estimate))
    elif entry:
        request |= {"slot_hour": entry.slot.hour, "is_provisional": entry.is_provisional}
    return request
