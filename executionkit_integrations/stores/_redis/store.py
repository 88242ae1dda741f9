"""The `Store` contract on Redis. Each method that writes is one script."""

import os
from collections.abc import Collection, Iterator, Sequence
from dataclasses import asdict
from functools import lru_cache
from typing import Any, Literal

from ..._values.periods import ALL_TIME
from .._contract import Access
from .._errors import no_journal, read_only
from .._format import keep_until
from .._types import Account, Balance, Clearing, Entry, Grouping, Label, Ranking, Row, Write
from . import listings
from .address import Client, checked_client
from .encoding import fields, limbs, read_balances, read_open_entry, word
from .link import Link, UrlLink
from .scripts import (
    BUDGET_NAMES,
    CLEAR,
    EXPIRE,
    FORMAT_1_NAMES,
    READ,
    REVISABLE_NAMES,
    SETTINGS,
    WRITE_NAMES,
    Job,
    Script,
    key_of,
    period_names,
)
from .sender import Result, Sender


def open_redis(source: object, timeout: float, access: Access) -> "RedisStore":
    """`source` is a URL or a redis-py client."""
    checked = source if isinstance(source, str) else checked_client(source)
    return _first_equal(RedisStore(checked, timeout, access))


@lru_cache(maxsize=16)
def _first_equal(store: "RedisStore") -> "RedisStore":
    """Trackers that are made for each request share one store, and so its connections."""
    return store


class RedisStore:
    """Keeps the counters, and of the entries only those that are open or may be revised."""

    def __init__(self, source: str | Client, timeout: float, access: Access) -> None:
        self._url = source if isinstance(source, str) else None
        self._link = UrlLink(source, timeout) if isinstance(source, str) else Link(source)
        self._is_read_only = access == "read"
        self._senders: dict[int, Sender] = {}  # By process.
        self.identity = self._link.identity
        # Services often make a client for each request, on one pool.
        self._settings = (getattr(source, "connection_pool", source), timeout, access)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, RedisStore) and self._settings == other._settings

    def __hash__(self) -> int:
        return hash(self._settings)

    @property
    def target(self) -> str:
        if self._url is None:
            raise TypeError(
                "A tracker that was made on a Redis client cannot be pickled. Give a URL instead, "
                "as in store='redis://host:6379/0', or make the tracker in each process."
            )
        return self._url

    def write(self, writes: Sequence[Write]) -> list[Result]:
        self._check_writable()
        process = os.getpid()
        sender = self._senders.get(process) or self._senders.setdefault(process, Sender(self._link))
        return sender.write(writes)

    def renew(self, root: str, entry_ids: Sequence[str], lease: float) -> None:
        lease_ms = int(lease * 1000)
        self._change(SETTINGS, root, [], action="renew", ids=list(entry_ids), lease_ms=lease_ms)

    def override(self, root: str, budget: str, cap: int | None) -> None:
        self._change(SETTINGS, root, [], action="override", budget=budget, cap=limbs(cap))

    def mark(self, root: str, account: Account, name: str, token: str) -> bool:
        budget, period = account
        mark = {"name": word(name), "token": word(token), "keep_until": keep_until(period)}
        names = period_names([period])
        return self._change(
            SETTINGS, root, names, action="mark", budget=budget, period=period, **mark
        )

    def clear(self, root: str, budgets: Sequence[str], clearing: Clearing) -> None:
        parts = [part for parts in clearing.credits.values() for part in parts]
        periods = period_names([ALL_TIME, *clearing.periods, *clearing.credits, *parts])
        names = [*periods, *WRITE_NAMES, *REVISABLE_NAMES, *FORMAT_1_NAMES]
        has_root = root in budgets
        self._change(CLEAR, root, names, budgets=budgets, has_root=has_root, **asdict(clearing))

    def forget_calls(self, root: str, top: str) -> bool:
        return False

    def drop_expired(self, roots: Collection[str], now: int) -> bool:
        self._check_writable()
        jobs = [Job(EXPIRE, root, ["expiry", *WRITE_NAMES], {"now": now}) for root in roots]
        replies = zip(jobs, self._link.try_together(jobs), strict=True)
        have_more = [self._link.run(job) if reply is None else reply for job, reply in replies]
        return any(have_more)

    def read(self, root: str, accounts: Sequence[Account]) -> tuple[list[Balance], list[Entry]]:
        names = period_names({period for _, period in accounts})
        balances, overdue = self._query(root, "balances", names, accounts=list(accounts))
        return read_balances(balances), [read_open_entry(root, each) for each in overdue]

    def holds(self, root: str, which: Literal["live", "overdue"]) -> list[Entry]:
        return [read_open_entry(root, record) for record in self._query(root, which, [])]

    def journal(
        self, root: str, budget: str, since: float, until: float, run_id: str | None
    ) -> Iterator[Entry]:
        raise no_journal(self.identity)

    def sums(
        self,
        root: str,
        budget: str,
        first_day: str,
        last_day: str,
        *,
        hour: int | None,
        by: Collection[Grouping],
        depth: int | None,
    ) -> Iterator[Row]:
        days = (first_day, last_day)
        return listings.sums(self._link, root, budget, *days, hour=hour, by=by, depth=depth)

    def ranking(self, root: str, budget: str, period: str, count: int) -> Ranking:
        return listings.ranking(self._link, root, budget, period, count)

    def budgets(self, root: str, top: str) -> Iterator[tuple[str, Label | None]]:
        return listings.labels(self._link, root, top)

    def roots(self) -> list[str]:
        keys = self._link.scan(key_of("*", "format"))
        return list({key.partition("{")[2].partition("}")[0] for key in keys})

    def close(self) -> None:
        self._link.close()

    def _check_writable(self) -> None:
        if self._is_read_only:
            raise read_only(self.identity)

    def _change(
        self, script: Script, root: str, names: Sequence[str], /, **request: object
    ) -> bool:
        self._check_writable()
        return bool(self._link.run(Job(script, root, [*BUDGET_NAMES, *names], fields(**request))))

    def _query(self, root: str, query: str, names: Sequence[str], **arguments: object) -> Any:
        return self._link.run(Job(READ, root, names, {"query": query, **arguments}))
