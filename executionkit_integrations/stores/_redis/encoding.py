"""What Redis adds to a request, and the values that its scripts return."""

import struct
from collections.abc import Sequence
from dataclasses import replace
from urllib.parse import quote

from ..._values.usage import Tally
from .._format import balance_from, decode_entry, encode_entry, join
from .._requests import Fields, request_for
from .._types import OPEN, Balance, Entry, Write
from .scripts import BUDGET_NAMES, REVISABLE_NAMES, WRITE_NAMES, period_names, row_names

_TALLY = struct.Struct("<13d")
_BALANCE = struct.Struct("<19d")  # A tally and three amounts.


def word(text: str) -> str:
    """Any text as ASCII with no spaces."""
    return quote(text, safe="")


def names_for(writes: Sequence[Write]) -> list[str]:
    """The keys that these writes may touch."""
    names = [*WRITE_NAMES]
    for write in writes:
        names += period_names(limit.period for limit in write.limits)
        entry = write.entry
        if entry and entry.revision == OPEN:
            continue
        names += BUDGET_NAMES
        if entry:
            day, _, periods = entry.slot
            names += [*REVISABLE_NAMES, *row_names([day]), f"steps:{day}"]
            kind = "credits" if entry.credit else "totals"
            names += [f"{kind}:{period}" for period in periods]
    return list(dict.fromkeys(names))


def write_fields(write: Write) -> Fields:
    request, entry = request_for(write, word), write.entry
    if entry and entry.revision == OPEN:
        # Only a journal needs the details.
        estimate = entry.estimate and replace(entry.estimate(), details=None)
        request["record"] = encode_entry(entry.settled(estimate))
    elif entry:
        request |= {"slot_hour": entry.slot.hour, "is_provisional": entry.is_provisional}
    return request


def read_tallies(packed: bytes) -> list[Tally]:
    return [join(list(map(int, numbers))) for numbers in _TALLY.iter_unpack(packed)]


def read_balances(packed: bytes) -> list[Balance]:
    return [balance_from(list(map(int, numbers))) for numbers in _BALANCE.iter_unpack(packed)]


def read_open_entry(root: str, record: bytes) -> Entry:
    """Format 1 puts a line before the record."""
    return decode_entry(root, record.rpartition(b"\n")[2])
