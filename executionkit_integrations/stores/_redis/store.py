"""The store for many machines. Each write is one script from lua/, in one round trip."""

import struct
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import lru_cache, partial
from typing import Any, cast
from urllib.parse import quote, unquote
from weakref import WeakKeyDictionary

from ..._values.errors import StoreUnavailableError
from ..._values.periods import ALL_TIME, KINDS, Per, Slot, slot_of
from ..._values.usage import Tally
from .._base import Account, Balance, Entry, Hold, Label, Limit, OpenHold, Row
from .._expiry import Span, drop_time
from .._records import (
    FORMAT_VERSION,
    LIMB,
    Overdue,
    decode_hold,
    decode_label,
    encode_hold,
    encode_label,
    join,
    open_in,
    split,
    to_json,
)
from .link import Link
from .scripts import PREFIX, key_prefix, run_script
from .target import Target, from_client, from_url

# Redis runs one script at a time, so listings and resets go in pages.
_PAGE = 1000
_RESET_PAGE = 20

_BOOKING_KEYS = ("expiry", "budgets", "labels", "lapsed-shares")
_MONEY = struct.Struct("<2d")
_BALANCE = struct.Struct("<4d")
_TALLY = struct.Struct("<13d")


class RedisStore:
    """Keeps the `Store` contract in Redis."""

    def __init__(self, target: Target, timeout: float, read_only: bool) -> None:
        self._link = Link(target, timeout)
        self.identity = self._link.identity
        self.target = target
        self._read_only = read_only
        self._signature = (target, timeout, read_only)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, RedisStore) and self._signature == other._signature

    def __hash__(self) -> int:
        return hash(self.identity)

    def __reduce__(self) -> tuple[Any, ...]:
        return open_redis, self._signature

    def reserve(
        self, root: str, hold: Hold, limits: Sequence[Limit], lease: float
    ) -> tuple[bool, list[Balance]]:
        ceilings = [(budget, period, *divmod(most, LIMB)) for budget, period, most in limits]
        amounts = [(budget, *divmod(amount, LIMB)) for budget, amount in hold.amounts]
        reply = self._write(
            "reserve",
            root,
            _totals_keys(limits),
            hold.id,
            to_json((int(lease * 1000), ceilings)),
            to_json((hold.slot.periods, amounts)),
            encode_hold(hold),
        )
        return reply.startswith(b"1"), [
            (int(spent_high) * LIMB + int(spent_low), int(held_high) * LIMB + int(held_low))
            for spent_high, spent_low, held_high, held_low in _BALANCE.iter_unpack(reply[1:])
        ]

    def settle(
        self, root: str, hold_id: str, entry: Entry | None, watch: Sequence[Account]
    ) -> list[int]:
        keys, booking = _encode_entry(entry) if entry else ((), False)
        estimate: object = False
        budgets = [budget for budget, _ in watch]
        while True:
            reply = self._write(
                "settle",
                root,
                _BOOKING_KEYS + keys + _totals_keys(watch),
                hold_id,
                to_json((booking, estimate, budgets)),
            )
            if isinstance(reply, bytes):
                break
            if reply[0] == b"lapsed":
                more_keys, estimate = _encode_entry(decode_hold(reply[1]).estimate)
                keys += more_keys
            elif entry:
                self._drop(root, reply[1], entry.slot)
                reply = reply[2]
                break
        return [int(high) * LIMB + int(low) for high, low in _MONEY.iter_unpack(reply)]

    def read(self, root: str, accounts: Sequence[Account]) -> list[tuple[Tally, int]]:
        records, *packed = self._read("read", root, _totals_keys(accounts), to_json(accounts))
        overdue = Overdue(records)
        results = []
        for account, total, reserved in zip(accounts, packed[::2], packed[1::2], strict=True):
            high, low = _MONEY.unpack(reserved) if reserved else (0, 0)
            tally = _tallies(total)[0] if total else Tally()
            results.append(overdue.balance(account, tally, int(high) * LIMB + int(low)))
        return results

    def renew(self, root: str, hold_ids: Sequence[str], lease: float) -> None:
        self._write("renew", root, (), to_json((int(lease * 1000), list(hold_ids))))

    def holds(self, root: str, budget: str) -> list[OpenHold]:
        return open_in(budget, map(decode_hold, self._read("holds", root, ())))

    def rows(
        self, root: str, budget: str, first_day: str, last_day: str, *, descendants: bool
    ) -> list[Row]:
        # A row's name is its budget's key, a space and the rest. "!" and "0" follow " " and "/".
        ranges = [(f"[{budget} ", f"({budget}!"), (f"[{budget}/", f"({budget}0")]
        while True:
            overdue, days, _ = self._survey(root)
            days = [day for day in days if first_day <= day <= last_day]
            stored = [
                row
                for first, last in ranges[: 1 + descendants]
                for row in self._rows_between(root, days, first, last)
            ]
            # A hold that lapsed while the pages were read might show twice.
            if not overdue or overdue <= self._survey(root)[0]:
                return Overdue(overdue).rows(stored, budget, first_day, last_day, descendants)

    def budgets(self) -> list[tuple[str, Label | None]]:
        found: dict[str, Label | None] = {}
        for root in set(self._roots()):
            found.update(Overdue(self._survey(root)[0]).budgets())
            for page in self._budget_pages(root, "-", "+", _PAGE):
                for key, label, total in zip(*page, strict=True):
                    if label or (total and any(_tallies(total)[0])):
                        found[key.decode()] = decode_label(label)
        return list(found.items())

    def claim(self, root: str, account: Account, name: str, token: str) -> bool:
        budget, period = account
        keys = ("expiry", "budgets", f"totals:{period}")
        claim = (budget, _word(name), _word(token), drop_time(period) or False)
        return bool(self._write("claim", root, keys, to_json(claim)))

    def reset(self, root: str, budget: str, slot: Slot, per: Per | None) -> None:
        span = Span(slot, per)
        self._lapse(root, self._survey(root)[0])
        _, days, periods = self._survey(root)
        days = [day for day in {*days, slot.day} if span.first_day <= day <= span.last_day]
        periods = list({*periods, *slot.periods})
        keys = ("lapsed-shares", *_days_keys(days), *(f"totals:{period}" for period in periods))
        what = (
            *(span.first_day, span.last_day, span.hour or False),
            [slot_of(day, 0).periods[1:4] for day in days],
            periods,
            (slot.periods[KINDS.index(per)], slot.periods[-1]),
        )
        self._write("reset", root, keys, to_json(([budget], *what)))
        for page, _, _ in self._budget_pages(root, f"[{budget}/", f"({budget}0", _RESET_PAGE):
            self._write("reset", root, keys, to_json(([key.decode() for key in page], *what)))

    def close(self) -> None:
        self._link.close()

    def _read(self, script: str, root: str, keys: tuple[str, ...], *arguments: str) -> Any:
        reply = self._link.run(partial(run_script, script, root, keys, arguments))
        if isinstance(reply, list) and reply[:1] == [b"format"]:
            raise self._link.unavailable(_format_problem(reply[1].decode(), root))
        return reply

    def _write(self, script: str, root: str, keys: tuple[str, ...], *arguments: str) -> Any:
        if self._read_only:
            raise StoreUnavailableError(f"The store {self.identity} was opened only for reading.")
        while True:
            reply = self._read(script, root, keys, *arguments)
            if not isinstance(reply, list) or reply[0] != b"overdue":
                return reply
            self._lapse(root, set(reply[1]))

    def _lapse(self, root: str, records: set[bytes]) -> None:
        for record in records:
            hold = decode_hold(record)
            keys, estimate = _encode_entry(hold.estimate)
            keys = (*_BOOKING_KEYS, *keys, "lapsed-order")
            arguments = (hold.id, record.decode(), to_json(estimate))
            self._write("lapse", root, keys, *arguments)

    def _drop(self, root: str, old_keys: list[bytes], now: Slot) -> None:
        keys = ("expiry", *(key.decode().removeprefix(key_prefix(root)) for key in old_keys))
        # The settle has landed, and a later one will find these keys again.
        with suppress(StoreUnavailableError):
            self._write("drop", root, keys, str(now.hour))

    def _survey(self, root: str) -> tuple[set[bytes], list[str], list[str]]:
        """The overdue holds, the days that have rows, and the periods that have totals."""
        overdue, keys = self._read("survey", root, ("expiry",))
        names = [key.decode().split(":")[-2:] for key in keys]
        days = [name for kind, name in names if kind == "rows"]
        return set(overdue), days, [name for kind, name in names if kind == "totals"]

    def _rows_between(self, root: str, days: list[str], first: str, last: str) -> Iterator[Row]:
        resume = first
        while days:
            page = self._read("rows", root, _days_keys(days), to_json((resume, first, last, _PAGE)))
            count = 0
            for day, (names, packed) in zip(days, page, strict=False):
                for name, tally in zip(names.decode().splitlines(), _tallies(packed), strict=True):
                    budget, hour, model, step = name.split(" ")
                    yield Row(budget, day, int(hour), unquote(model), unquote(step), tally)
                    count, resume = count + 1, f"({name}"
            days = days[len(page) - 1 :] if count == _PAGE else []

    def _budget_pages(self, root: str, first: str, last: str, size: int) -> Iterator[list[Any]]:
        keys = ("budgets", "labels", f"totals:{ALL_TIME}")
        while (page := self._read("budgets", root, keys, to_json((first, last, size))))[0]:
            yield page
            first = f"({page[0][-1].decode()}"

    def _roots(self) -> Iterator[str]:
        for key in self._link.scan(f"{PREFIX}{{*}}:format"):
            yield key.decode().partition("{")[2].partition("}")[0]


_by_client: WeakKeyDictionary[Any, dict[tuple[float, bool], RedisStore]] = WeakKeyDictionary()


def open_redis(target: object, timeout: float, read_only: bool) -> RedisStore:
    """Trackers that are made for each request share their connections."""
    if isinstance(target, str):
        return _open_url(target, timeout, read_only)
    if isinstance(target, dict):
        return RedisStore(cast(Target, target), timeout, read_only)
    stores = _by_client.get(target, {})
    if (timeout, read_only) not in stores:
        stores[timeout, read_only] = RedisStore(from_client(target), timeout, read_only)
        _by_client[target] = stores
    return stores[timeout, read_only]


@lru_cache(maxsize=16)
def _open_url(url: str, timeout: float, read_only: bool) -> RedisStore:
    return RedisStore(from_url(url), timeout, read_only)


def _format_problem(found: str, root: str) -> str:
    keys = f"{key_prefix(root)}*"
    if found.isdigit() and int(found) > FORMAT_VERSION:
        return (
            f"the keys {keys} have format {found}, which is newer than format {FORMAT_VERSION}, "
            "which this release reads. They were left untouched. Upgrade executionkit-integrations"
        )
    return (
        f"the keys {keys} are not a budget store, or some were evicted. They were left untouched. "
        "Use another database or budget name, or delete them"
    )


def _encode_entry(entry: Entry) -> tuple[tuple[str, ...], tuple[Any, ...]]:
    """An entry's keys and its argument, as entries.lua takes them."""
    slot, hourly, keep_until, model, step, tallies, labels = entry
    keys, drop_times = _slot_keys(slot)
    return keys, (
        slot.day,
        slot.hour,
        slot.hour if hourly else 0,
        keep_until,
        drop_times,
        _word(model),
        _word(step),
        [budget for budget, _ in tallies],
        [split(tally) for _, tally in tallies],
        [text for budget, label in labels for text in (budget, encode_label(label))],
    )


@lru_cache(maxsize=64)
def _slot_keys(slot: Slot) -> tuple[tuple[str, ...], list[int | None]]:
    totals = [f"totals:{period}" for period in slot.periods]
    keys = (*_days_keys([slot.day]), f"steps:{slot.day}", *totals)
    return keys, [drop_time(period) for period in slot.periods]


def _days_keys(days: list[str]) -> tuple[str, ...]:
    return tuple(f"{kind}:{day}" for day in days for kind in ("rows", "index"))


def _totals_keys(accounts: Sequence[Account] | Sequence[Limit]) -> tuple[str, ...]:
    return tuple([f"totals:{account[1]}" for account in accounts])


@lru_cache(maxsize=1024)
def _word(text: str) -> str:
    """Any text as ASCII with no spaces."""
    return quote(text, safe="")


def _tallies(packed: bytes) -> list[Tally]:
    return [join([int(number) for number in numbers]) for numbers in _TALLY.iter_unpack(packed)]
