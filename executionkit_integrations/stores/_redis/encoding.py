"""The contract's values as the scripts take them, and back from what the scripts return."""

import struct
from collections.abc import Mapping, Sequence
from dataclasses import replace
from urllib.parse import quote

from ..._values.usage import Tally
from .._format import LIMB, decode_entry, encode_entry, encode_label, join, periods_of, split
from .._types import OPEN, Balance, Entry, Label, Limit, Write
from .scripts import BUDGET_NAMES, REVISABLE_NAMES, WRITE_NAMES, period_names, row_names

Fields = dict[str, object]

_TALLY = struct.Struct("<13d")
_BALANCE = struct.Struct("<19d")  # A tally and three amounts.


def fields(**values: object) -> Fields:
    """None is left out, because Lua reads JSON's null as a value that is true."""
    return {name: value for name, value in values.items() if value is not None}


def limbs(amount: int | None) -> tuple[int, int] | None:
    return None if amount is None else divmod(amount, LIMB)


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
    return fields(
        entry=write.entry and _entry_fields(write.entry, write.lease),
        limits=[_limit_fields(limit) for limit in write.limits],
        labels=_label_fields(write.labels),
        default_labels=_label_fields(write.default_labels),
    )


def read_tallies(packed: bytes) -> list[Tally]:
    return [join(list(map(int, numbers))) for numbers in _TALLY.iter_unpack(packed)]


def read_balances(packed: bytes) -> list[Balance]:
    balances = []
    for packed_numbers in _BALANCE.iter_unpack(packed):
        numbers = list(map(int, packed_numbers))
        reserved, credits, override = (numbers[at] * LIMB + numbers[at + 1] for at in (13, 15, 17))
        tally = join(numbers[:13])
        balances.append(Balance(tally, reserved, None if override < 0 else override, credits))
    return balances


def read_open_entry(root: str, record: bytes) -> Entry:
    """Format 1 puts a line before the record."""
    return decode_entry(root, record.rpartition(b"\n")[2])


def _entry_fields(entry: Entry, lease: float) -> Fields:
    found: Fields = {
        "id": entry.id,
        "revision": entry.revision,
        "periods": entry.slot.periods,
        "amounts": {budget: limbs(amount) for budget, amount in entry.amounts.items()},
    }
    if entry.revision == OPEN:
        return found | {"record": _open_record(entry), "lease_ms": int(lease * 1000)}
    found |= {
        "day": entry.slot.day,
        "hour": entry.slot.hour,
        "keep_until": [time or False for time in periods_of(entry.slot).values()],
        "tallies": {budget: split(tally) for budget, tally in entry.tallies.items()},
        "is_provisional": entry.is_provisional,
    }
    if entry.charge:
        found |= {
            "row_hour": entry.row_hour,
            "model": word(entry.charge.model),
            "step": word(entry.charge.step),
            "rows_until": entry.charge.rows_until,
        }
    if entry.credit:
        budget, amount, receipt = entry.credit
        receipt = f"{budget} {receipt}" if receipt else None
        found["credit"] = fields(budget=budget, amount=limbs(amount), receipt=receipt)
    return found


def _open_record(entry: Entry) -> str:
    """Without the details, which only a journal needs."""
    estimate = entry.estimate and replace(entry.estimate(), details=None)
    return encode_entry(Entry(entry.id, entry.root, entry.slot, entry.amounts, OPEN, estimate))


def _limit_fields(limit: Limit) -> Fields:
    return fields(
        budget=limit.budget,
        period=limit.period,
        max_cost=limbs(limit.max_cost),
        need=limbs(limit.need),
        is_ceiling=limit.is_ceiling,
    )


def _label_fields(labels: Mapping[str, Label]) -> dict[str, str]:
    return {budget: encode_label(label) for budget, label in labels.items()}
