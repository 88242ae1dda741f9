"""How amounts, entries and labels are written down, and for how long. Format 2."""

import json
from collections.abc import Mapping, Sequence
from datetime import UTC, date, datetime, time, timedelta
from functools import lru_cache
from typing import Any, TypeVar

from .._values.periods import ALL_TIME, Slot, slot_of
from .._values.usage import CallUsage, Reply, Tally
from ._types import OPEN, Balance, Charge, Details, Entry, Label

Record = TypeVar("Record", Details, Reply, CallUsage)

FORMAT_VERSION = 2
DROPS_AT_ONCE = 500  # Of expired things, so that no call waits for a whole day's.

# A tree's rows name this many steps in a day. Any further step's go under OTHER_STEPS.
MAX_STEPS_PER_DAY = 200
OTHER_STEPS = "(other)"

# Totals outlive their period by a week, and a day more because its id does not say its time zone.
_GRACE_SECONDS = 8 * 86400

# Lua is exact to 2**53 and SQLite to 2**63, so money is kept as high * LIMB + low.
LIMB = 10**15

# A tag can be any object, and must not keep its call from being stored.
to_json = json.JSONEncoder(separators=(",", ":"), default=str).encode


def split(tally: Tally) -> tuple[int, ...]:
    """Thirteen numbers: the two limbs of the cost, those of its estimated part, and the counts."""
    cost, estimated, *counts = tally
    return (*divmod(cost, LIMB), *divmod(estimated, LIMB), *counts)


def join(numbers: Sequence[int]) -> Tally:
    """The reverse of `split`."""
    cost, estimated = numbers[0] * LIMB + numbers[1], numbers[2] * LIMB + numbers[3]
    return Tally._make((cost, estimated, *numbers[4:]))


def balance_from(numbers: Sequence[Any]) -> Balance:
    """From a tally's numbers, and three amounts' limbs. No override is None, or below 0."""
    *tally, reserved_high, reserved_low, credits_high, credits_low, cap_high, cap_low = numbers
    return Balance(
        tally=join(tally),
        reserved=reserved_high * LIMB + reserved_low,
        override=None if cap_high is None or cap_high < 0 else cap_high * LIMB + cap_low,
        credits=credits_high * LIMB + credits_low,
    )


@lru_cache(maxsize=1024)
def keep_until(period: str) -> int | None:
    """When a period's totals, credits and alert marks may go, in seconds since the epoch."""
    if period == ALL_TIME:
        return None
    if period.startswith("H"):
        return int(period[1:]) + _GRACE_SECONDS
    if "W" in period:
        end = date.fromisoformat(period) + timedelta(days=7)
    elif period.count("-") == 1:
        end = (date.fromisoformat(period + "-01") + timedelta(days=31)).replace(day=1)
    else:
        end = date.fromisoformat(period) + timedelta(days=1)
    return int(datetime.combine(end, time(), UTC).timestamp()) + _GRACE_SECONDS


@lru_cache(maxsize=64)
def periods_of(slot: Slot) -> Mapping[str, int | None]:
    """The five periods that an entry counts in, each with its `keep_until`."""
    return {period: keep_until(period) for period in slot.periods}


def encode_entry(entry: Entry) -> str:
    """An open entry is written with its estimate. Format 1's holds are the start of this form."""
    charge = entry.estimate() if entry.estimate else entry.charge
    day, hour, _ = entry.slot
    record: list[object] = [entry.id, day, hour, list(entry.amounts.items()), None]
    if charge:
        row = [day, hour, charge.hourly, charge.rows_until, charge.model, charge.step]
        record[-1] = [*row, list(charge.tallies.items())]
        record += [charge.entry_until, charge.details and _plain(charge.details)]
    return to_json(record)


def decode_entry(root: str, record: str | bytes, revision: int = OPEN) -> Entry:
    entry_id, day, hour, amounts, booked, *additions = json.loads(record)
    entry = Entry(entry_id, root, slot_of(day, hour), dict(amounts), revision)
    if booked:
        _, _, hourly, rows_until, model, step, shares = booked
        entry_until, details = additions or (rows_until, None)
        tallies = {budget: Tally(*numbers) for budget, numbers in shares}
        details = details and _restored(Details, {"id": "", **details})
        charge = Charge(model, step, tallies, hourly, rows_until, entry_until, details)
        if revision == OPEN:
            entry.estimate = lambda: charge
        else:
            entry.charge = charge
    return entry


@lru_cache(maxsize=64)
def encode_label(label: Label) -> str:
    return to_json(label)


def decode_label(record: str | bytes | None) -> Label | None:
    return Label(*json.loads(record)) if record else None


# The fields of `Details` and of `Reply` that are lists of replies.
_OF_REPLIES = ("replies", "passes")


def _plain(record: Details | Reply | CallUsage) -> dict[str, Any]:
    """Fields are written by name, and only where they are set, so that releases can add more."""
    names: Sequence[str] = record.__match_args__
    plain = {name: value for name in names if (value := getattr(record, name))}
    for name in plain.keys() & _OF_REPLIES:
        plain[name] = [_plain(reply) for reply in plain[name]]
    if "usage" in plain:
        plain["usage"] = _plain(plain["usage"])
    if isinstance(record, CallUsage) and record.stated_cost is not None:  # It may be 0.
        plain["stated_cost"] = record.stated_cost
    return plain


def _restored(kind: type[Record], plain: dict[str, Any]) -> Record:
    """The reverse of `_plain`. It passes over the fields that only a later release knows."""
    values = {name: plain[name] for name in kind.__match_args__ if name in plain}
    for name, value in values.items():
        if name in _OF_REPLIES:
            values[name] = tuple(_restored(Reply, reply) for reply in value)
        elif name == "usage":
            values[name] = _restored(CallUsage, value)
        elif isinstance(value, list):
            values[name] = tuple(value)
    return kind(**values)
