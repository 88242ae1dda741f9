"""A write as the servers' own code takes it, in Postgres's function and in Redis's script.

Each amount is its two limbs. A field with no value is left out, as Lua takes JSON's null for true.
"""

from collections.abc import Callable
from typing import Any

from ._format import LIMB, encode_label, periods_of, split
from ._types import OPEN, Entry, Write

Fields = dict[str, Any]


def fields(**values: object) -> Fields:
    return {name: value for name, value in values.items() if value is not None}


def limbs(amount: int | None) -> tuple[int, int] | None:
    return None if amount is None else divmod(amount, LIMB)


def request_for(write: Write, encode_name: Callable[[str], str]) -> Fields:
    """Each store adds what it keeps of the entry itself."""
    limits = [
        fields(
            budget=limit.budget,
            period=limit.period,
            max_cost=limbs(limit.max_cost),
            need=limbs(limit.need),
            is_ceiling=limit.is_ceiling,
        )
        for limit in write.limits
    ]
    labels = [
        {"budget": key, "label": encode_label(label), "replaces": key in write.labels}
        for key, label in {**write.default_labels, **write.labels}.items()
    ]
    request = fields(root=write.root, lease=write.lease, limits=limits, labels=labels or None)
    return request | _entry_fields(write.entry, encode_name) if write.entry else request


def _entry_fields(entry: Entry, encode_name: Callable[[str], str]) -> Fields:
    """A *part* is what the entry adds to one budget: to what is `held`, and to its `tally`."""
    periods, sign = periods_of(entry.slot), 1 if entry.revision == OPEN else -1
    parts: dict[str, Fields] = {key: {"budget": key} for key in entry.budgets}
    for key, amount in entry.amounts.items():
        parts[key]["held"] = limbs(sign * amount)
    for key, tally in entry.tallies.items():
        parts[key]["tally"] = split(tally)
    found: Fields = {"id": entry.id, "revision": entry.revision, "parts": list(parts.values())}
    found |= {"periods": list(periods), "periods_until": list(periods.values())}
    found |= {"day": entry.slot.day, "hour": entry.row_hour}
    if charge := entry.charge:
        found |= {"model": encode_name(charge.model), "step": encode_name(charge.step)}
        found["rows_until"] = charge.rows_until
    if credit := entry.credit:
        found |= fields(credited=credit.budget, credit=limbs(credit.amount), receipt=credit.receipt)
        found["parts"] = [{"budget": credit.budget}]
    return found
