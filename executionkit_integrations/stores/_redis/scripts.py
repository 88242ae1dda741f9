"""The scripts in lua/, the keys that they work on, and the values that they return.

Each key's name follows `executionkit:{<root>}:`. Format 1 has the same keys down to `ended`, so
migrating a tree only raises its `format`, which shuts older workers out. FORMAT_1_NAMES are the
keys that only they used.

| Name | Type | Holds |
|---|---|---|
| format | string | The format's version |
| totals:<period> | hash | Each budget's tally, and its alert marks |
| credits:<period>, overrides | hashes | Each budget's amount |
| receipts | sorted set | Each credit's budget and id |
| rows:<day>, index:<day> | hash, sorted set | Each row's tally; the rows' names in order |
| steps:<day> | set | The day's steps |
| expiry | sorted set | When each key of a day or a period may be dropped |
| budgets, labels | sorted set, hash | Every budget's key in order; their labels |
| holds, leases | hash, sorted set | Each open entry; when its lease ends |
| reserved | hash | What is reserved in each budget and period |
| ended, ended-earlier | sets | The latest ids that are no longer open |
| estimates, provisional, each with -earlier | sorted sets | The entries that may be revised |
| senders, senders-seen | hash, sorted set | What each process may send again; when it last wrote |
"""

import struct
from collections.abc import Callable, Iterable, Mapping
from functools import lru_cache
from hashlib import sha1
from pathlib import Path
from typing import NamedTuple
from urllib.parse import quote

from ..._values.usage import Tally
from .._format import (
    DROPS_AT_ONCE,
    FORMAT_VERSION,
    LIMB,
    MAX_STEPS_PER_DAY,
    OTHER_STEPS,
    balance_from,
    join,
    to_json,
)
from .._types import LAPSED, OPEN, SETTLED, Balance

_GENERATION = 100_000  # The members at which a key replaces its "-earlier" one.

_CONSTANTS = f"""
local VERSION, LIMB, GENERATION = '{FORMAT_VERSION}', {LIMB}, {_GENERATION}
local OPEN, LAPSED, SETTLED, DROPS_AT_ONCE = {OPEN}, {LAPSED}, {SETTLED}, {DROPS_AT_ONCE}
local MAX_STEPS_PER_DAY, OTHER_STEPS = {MAX_STEPS_PER_DAY}, '{quote(OTHER_STEPS)}'
"""

# Every script declares these. The format comes first, as common.lua reads the prefix from it.
_COMMON_NAMES = ["format", "totals:all", "overrides", "holds", "leases", "reserved"]
_COMMON_NAMES += ["ended", "ended-earlier", "senders", "senders-seen"]
# A reservation leaves these out, as redis-py takes a while over each.
OTHER_NAMES = ["expiry", "budgets", "labels", "receipts"]
OTHER_NAMES += ["estimates", "estimates-earlier", "provisional", "provisional-earlier"]
FORMAT_1_NAMES = ("inventory", "lapsed", "lapsed-shares", "lapsed-order")

_TALLY = struct.Struct("<13d")
_BALANCE = struct.Struct("<19d")  # A tally and three amounts.


class Script:
    """The source is read at import: a settle may come after an upgrade has replaced the files."""

    def __init__(self, *parts: str) -> None:
        folder = Path(__file__).parent / "lua"
        texts = [(folder / f"{part}.lua").read_text("utf-8") for part in ("common", *parts)]
        self.source = _CONSTANTS + "".join(texts)
        self.digest = sha1(self.source.encode(), usedforsecurity=False).hexdigest()


WRITE = Script("counters", "entries", "write")
SETTINGS = Script("counters", "settings")
CLEAR = Script("clear")
EXPIRE = Script("expire")
READ = Script("read")
SUMS = Script("sums")


class Job(NamedTuple):
    """One run of a script in one tree."""

    script: Script
    root: str
    names: list[str]  # Of the keys that it may touch, beyond the common ones. It may ask for more.
    make_request: Callable[[], Mapping[str, object]]  # It is called for each attempt.

    def arguments(self) -> list[object]:
        """What follows the script in EVAL or EVALSHA."""
        keys = _keys_of(self.root, tuple(self.names))
        return [len(keys), *keys, to_json(self.make_request())]


def key_of(root: str, name: str) -> str:
    """The braces put a whole tree in one slot of a cluster. A root's key has none of its own."""
    return f"executionkit:{{{root}}}:{name}"


def period_names(periods: Iterable[str]) -> list[str]:
    return [f"{kind}:{period}" for period in periods for kind in ("totals", "credits")]


def row_names(days: Iterable[str]) -> list[str]:
    return [f"{kind}:{day}" for day in days for kind in ("rows", "index")]


@lru_cache(maxsize=64)
def word(text: str) -> str:
    """Any text as ASCII with no spaces."""
    return quote(text, safe="")


def read_tallies(packed: bytes) -> list[Tally]:
    return [join(list(map(int, numbers))) for numbers in _TALLY.iter_unpack(packed)]


def read_balances(packed: bytes) -> list[Balance]:
    return [balance_from(list(map(int, numbers))) for numbers in _BALANCE.iter_unpack(packed)]


@lru_cache(maxsize=64)
def _keys_of(root: str, names: tuple[str, ...]) -> list[bytes]:
    return [key_of(root, name).encode() for name in dict.fromkeys([*_COMMON_NAMES, *names])]
