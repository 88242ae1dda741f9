"""Rebuilds a key that Redis has lost, from the tree's other keys where they allow it."""

import warnings
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from datetime import UTC, datetime
from functools import partial
from itertools import chain, islice
from typing import Any

from ..._values.errors import CostWarning
from ..._values.periods import slot_of
from ..._values.usage import Tally
from ..._values.warn import logger
from .._format import split
from .link import Link
from .listings import stored_days, sum_rows
from .scripts import MEND, OTHER_NAMES, READ, SEAL, STAGE_NAMES, Script, decoded, key_of, run_script
from .target import Client

_ENTRIES_AT_ONCE = 1000
_LEASE_MS = 60_000  # For a hold whose lease was lost. A live worker renews it before then.

# What becomes of each kind of key. A kind comes after those that it is rebuilt from.
_OUTCOMES = {
    "format": "It was restored, and no spend is missing",
    "expiry": "It was rebuilt, but the days that are stored now will never expire",
    "index": "It was rebuilt, and no spend is missing",
    "rows": "That day's earlier calls are missing from reports, but still count against caps",
    "totals": (
        "Its totals were rebuilt from the days that are still stored. Charge again any spend "
        "that is missing. Alerts may fire again"
    ),
    "credits": "That period's credits are gone. Give them again, with new ids",
    "overrides": "Every override_cap under this root is gone. Set them again",
    "receipts": "A credit that is given again with an earlier id will count twice",
    "labels": "Reports show no cap for a budget until its next call",
    "budgets": "It was rebuilt, and no spend is missing",
    "holds": "Running calls have lost their reservations, and count when they end",
    "leases": "It was rebuilt, and no spend is missing",
    "reserved": "It was rebuilt, and no spend is missing",
    "lapsed": "A call that ends after its reservation lapsed may count beside its estimate",
    "lapsed-shares": "A call that ends after its reservation lapsed may count beside its estimate",
}


class Mender:
    """Mends one tree. Several workers may do so at once, and the one that finishes a key warns."""

    def __init__(self, link: Link, root: str) -> None:
        self._link = link
        self._root = root

    def mend(self) -> None:
        request = {"query": "lost", "needs_dated_keys": True}
        mended = set()
        while lost := decoded(self._run(READ, [*STAGE_NAMES, *OTHER_NAMES], request)):
            name = min(lost, key=lambda name: list(_OUTCOMES).index(_kind_of(name)))
            if name in mended:
                raise self._link.unavailable(
                    f"it lost the key {key_of(self._root, name)} again as soon as that was "
                    "rebuilt. Set maxmemory-policy to noeviction"
                )
            mended.add(name)
            last: dict[str, object] = {"is_last": True, "lease_ms": _LEASE_MS}
            parts = chain(self._contents(name), [last])
            if all(self._run(MEND, [name], {"name": name, **part}) for part in parts):
                warn_of_loss(self._link, self._root, name, _OUTCOMES[_kind_of(name)])

    def _contents(self, name: str) -> Iterator[dict[str, object]]:
        """What the other keys say was in this one, in parts."""
        kind, _, period = name.partition(":")
        if kind == "totals":
            totals = iter(self._totals(period).items())
            while page := list(islice(totals, _ENTRIES_AT_ONCE)):
                yield {"tallies": {budget: split(tally) for budget, tally in page}}
        elif kind == "index":
            for fields in self._fields(f"rows:{period}"):
                yield {"members": fields}
        elif kind == "budgets":
            for source in ("totals:all", "credits:all", "labels", "overrides"):
                for fields in self._fields(source):
                    yield {"members": [field.partition(" ")[0] for field in fields]}

    def _totals(self, period: str) -> dict[str, Tally]:
        days = stored_days(self._run)
        hour = int(period[1:]) if period.startswith("H") else None
        if hour is None:
            days = [day for day in days if period in slot_of(day, 0).periods]
        else:
            # In any time zone, an hour's day is at most one away from its day in UTC.
            near = {_utc_day(hour + shift) for shift in (-86400, 0, 86400)}
            days = [day for day in days if day in near]
        totals: dict[str, Tally] = {}
        for row in sum_rows(self._run, self._root, days, hour=hour, by=(), depth=None):
            totals[row.budget] = totals.get(row.budget, Tally()).plus(row.tally)
        return totals

    def _fields(self, name: str) -> Iterator[list[str]]:
        cursor = None
        while cursor != 0:
            cursor, entries = self._link.run(partial(_scan, key_of(self._root, name), cursor or 0))
            yield [field for field in decoded(entries) if field != SEAL]

    def _run(self, script: Script, names: Iterable[str], request: Mapping[str, object]) -> Any:
        request = {**request, "ignores_losses": True}
        return run_script(self._link, self._root, script, names, request)


def warn_of_loss(link: Link, root: str, name: str, outcome: str) -> None:
    message = (
        f"The store {link.identity} lost the key {key_of(root, name)}. {outcome}. "
        "If Redis evicted it, set maxmemory-policy to noeviction."
    )
    logger.warning(message)
    # A warning that is set to raise must not stop the cost that is being stored.
    with suppress(CostWarning):
        warnings.warn(message, CostWarning, stacklevel=2)


def _kind_of(name: str) -> str:
    return name.partition(":")[0]


def _scan(key: str, cursor: int, client: Client) -> Any:
    return client.hscan(key, cursor, count=_ENTRIES_AT_ONCE)


def _utc_day(moment: int) -> str:
    return datetime.fromtimestamp(moment, UTC).date().isoformat()
