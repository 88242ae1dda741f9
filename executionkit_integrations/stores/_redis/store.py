"""The `Store` contract on Redis. Each method that writes is one script."""

import os
from collections.abc import Collection, Iterator, Sequence
from dataclasses import asdict
from functools import lru_cache, partial
from typing import Any, Literal
from urllib.parse import unquote

from ..._values.errors import StoreUnavailableError
from ..._values.periods import ALL_TIME
from ..._values.usage import Tally
from .._errors import no_journal
from .._format import decode_entry, decode_label, keep_until
from .._requests import fields, limbs
from .._types import (
    Account,
    Balance,
    Clearing,
    Entry,
    Keys,
    Label,
    Ranking,
    Row,
    Selection,
    Write,
    below,
)
from . import scripts
from .address import Client, checked_client
from .link import Link, UrlLink
from .scripts import Job, Script, key_of, period_names, read_balances, read_tallies, row_names, word
from .writing import Result, Sender

# Redis runs one script at a time, so listings are read in short pages.
_ROWS_AT_ONCE = 10_000
_FIELDS_AT_ONCE = 2_000  # Of one hash. Lua can pass only a few thousand arguments at once.


def open_redis(source: object, timeout: float) -> "RedisStore":
    """`source` is a URL or a redis-py client."""
    checked = source if isinstance(source, str) else checked_client(source)
    return _first_equal(RedisStore(checked, timeout))


@lru_cache(maxsize=16)
def _first_equal(store: "RedisStore") -> "RedisStore":
    """Trackers that are made for each request share one store, and so its connections."""
    return store


class RedisStore:
    """Keeps the counters, and of the entries only those that are open or may be revised."""

    def __init__(self, source: str | Client, timeout: float) -> None:
        self._url = source if isinstance(source, str) else None
        self._link = UrlLink(source, timeout) if isinstance(source, str) else Link(source)
        self._senders: dict[int, Sender] = {}  # By process.
        self.identity = self._link.identity
        # Services often make a client for each request, on one pool.
        self._settings = (getattr(source, "connection_pool", source), timeout)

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
        process = os.getpid()
        sender = self._senders.get(process) or self._senders.setdefault(process, Sender(self._link))
        return sender.write(writes)

    def renew(self, root: str, entry_ids: Sequence[str], lease: float) -> None:
        self._run(scripts.SETTINGS, root, [], action="renew", ids=entry_ids, lease=lease)

    def override(self, root: str, budget: str, cap: int | None) -> None:
        self._run(scripts.SETTINGS, root, [], action="override", budget=budget, cap=limbs(cap))

    def mark(self, root: str, account: Account, name: str, token: str) -> bool:
        budget, period = account
        mark = {"budget": budget, "period": period, "keep_until": keep_until(period)}
        mark |= {"name": word(name), "token": word(token)}
        return bool(
            self._run(scripts.SETTINGS, root, period_names([period]), action="mark", **mark)
        )

    def clear(self, root: str, budgets: Sequence[str], clearing: Clearing) -> None:
        parts = [part for parts in clearing.credits.values() for part in parts]
        periods = period_names([ALL_TIME, *clearing.periods, *clearing.credits, *parts])
        names = [*periods, *scripts.FORMAT_1_NAMES]
        self._run(
            scripts.CLEAR,
            root,
            names,
            budgets=budgets,
            has_root=root in budgets,
            **asdict(clearing),
        )

    def forget_calls(self, root: str, keys: Keys) -> bool:
        return False

    def drop_expired(self, roots: Collection[str], now: int) -> bool:
        jobs = [Job(scripts.EXPIRE, root, ["expiry"], partial(dict, now=now)) for root in roots]
        has_more = False
        for reply in self._link.run_all(jobs):
            if isinstance(reply, StoreUnavailableError):
                raise reply
            has_more |= bool(reply)
        return has_more

    def read(self, root: str, accounts: Sequence[Account]) -> tuple[list[Balance], list[Entry]]:
        names = period_names({period for _, period in accounts})
        balances, overdue = self._run(
            scripts.READ, root, names, query="balances", accounts=accounts
        )
        return read_balances(balances), _open_entries(root, overdue)

    def holds(self, root: str, which: Literal["live", "overdue"]) -> list[Entry]:
        return _open_entries(root, self._run(scripts.READ, root, [], query=which))

    def journal(
        self, root: str, budget: str, since: float, until: float, run_id: str | None
    ) -> Iterator[Entry]:
        raise no_journal(self.identity)

    def sums(self, root: str, selection: Selection) -> Iterator[Row]:
        keys, deepest, first_day, last_day, hour, by = selection
        names = map(bytes.decode, self._run(scripts.READ, root, [], query="dated"))
        stored_days = (name.removeprefix("rows:") for name in names if name.startswith("rows:"))
        days = sorted(day for day in stored_days if first_day <= day <= last_day)
        if not days:
            return
        request = {"days": days, "hour": hour, "deepest": deepest, "by": dict.fromkeys(by, True)}
        count = min(_ROWS_AT_ONCE // len(days) + 1, _FIELDS_AT_ONCE)
        for groups, packed in self._pages(
            scripts.SUMS, root, row_names(days), keys, count, **request
        ):
            for group, tally in zip(groups, read_tallies(packed), strict=True):
                day, budget, model, step = group.split(" ")
                yield Row(budget, day, unquote(model), unquote(step), tally)

    def totals(self, root: str, keys: Keys, period: str) -> Iterator[tuple[str, Tally]]:
        for budgets, packed in self._pages_of(root, f"totals:{period}", keys, query="totals"):
            yield from zip(budgets, read_tallies(packed), strict=True)

    def ranking(self, root: str, budget: str, period: str, count: int) -> Iterator[Ranking]:
        request = {"query": "ranking", "parent": budget, "most": count}
        for page in self._pages_of(root, f"totals:{period}", below(budget), **request):
            budgets, packed, children, total, is_flat = page
            dearest = list(zip(budgets, read_tallies(packed), strict=True))
            yield Ranking(dearest, children, read_tallies(total)[0], bool(is_flat))

    def budgets(self, root: str, keys: Keys) -> Iterator[tuple[str, Label | None]]:
        for budgets, labels in self._pages_of(root, "labels", keys, query="labels"):
            yield from zip(budgets, map(decode_label, labels.split(b"\n")), strict=False)

    def roots(self) -> list[str]:
        keys = self._link.scan(key_of("*", "format"))
        return list({key.partition("{")[2].partition("}")[0] for key in keys})

    def close(self) -> None:
        self._link.close()

    def _run(self, script: Script, root: str, names: list[str], /, **request: object) -> Any:
        return self._link.run(
            Job(script, root, scripts.OTHER_NAMES + names, partial(fields, **request))
        )

    def _pages_of(self, root: str, name: str, keys: Keys, **request: object) -> Iterator[list[Any]]:
        """A query's replies for the budgets' fields in the hash of this name."""
        return self._pages(scripts.READ, root, [name], keys, _FIELDS_AT_ONCE, hash=name, **request)

    def _pages(
        self, script: Script, root: str, names: list[str], keys: Keys, count: int, **request: object
    ) -> Iterator[list[Any]]:
        """A reply has where it stopped if more may follow, some names, and then its own values."""
        # A row's name is its budget's key, a space and more. "!" follows " ".
        start, stop = f"[{keys.first}", f"({keys.last}!"
        while True:
            reply = self._run(script, root, names, start=start, stop=stop, count=count, **request)
            last, found, *values = reply
            yield [found.decode().splitlines(), *values]
            if last is None:
                return
            start = f"({last.decode()}"


def _open_entries(root: str, records: list[bytes]) -> list[Entry]:
    """Format 1 puts a line before each record."""
    return [decode_entry(root, record.rpartition(b"\n")[2]) for record in records]
