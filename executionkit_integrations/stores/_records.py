"""How the shared stores write amounts and holds down, and read holds that nobody has lapsed yet."""

import json
from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import NamedTuple

from .._values.names import is_within
from .._values.periods import Slot, slot_of
from .._values.usage import Tally
from ._base import Account, Entry, Hold, Label, OpenHold, Row

FORMAT_VERSION = 1
RECENT_IDS = 100_000

# Lua is exact to 2**53 and SQLite to 2**63, so money is kept as high * LIMB + low.
LIMB = 10**15

to_json = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode


def split(tally: Tally) -> tuple[int, ...]:
    """Thirteen numbers: the two limbs of the cost, those of its estimated part, and the counts."""
    return divmod(tally[0], LIMB) + divmod(tally[1], LIMB) + tally[2:]


def join(numbers: Sequence[int]) -> Tally:
    return Tally(numbers[0] * LIMB + numbers[1], numbers[2] * LIMB + numbers[3], *numbers[4:])


class StoredHold(NamedTuple):
    id: str
    slot: Slot
    amounts: list[tuple[str, int]]
    estimate: Entry


def encode_hold(hold: Hold) -> str:
    slot, hourly, keep_until, model, step, tallies, _ = hold.estimate()
    estimate = (slot.day, slot.hour, hourly, keep_until, model, step, tallies)
    return to_json((hold.id, hold.slot.day, hold.slot.hour, hold.amounts, estimate))


def decode_hold(record: str | bytes) -> StoredHold:
    hold_id, day, hour, amounts, estimate = json.loads(record)
    *when, hourly, keep_until, model, step, counts = estimate
    tallies = [(budget, Tally(*numbers)) for budget, numbers in counts]
    return StoredHold(
        hold_id,
        slot_of(day, hour),
        [(budget, amount) for budget, amount in amounts],
        Entry(slot_of(*when), hourly, keep_until, model, step, tallies, ()),
    )


def decode_amounts(record: str) -> tuple[str, str, int, dict[str, int]]:
    """Only what a release needs: a hold's id, day, hour and amounts."""
    hold_id, day, hour, amounts, _ = json.loads(record)
    return hold_id, day, hour, dict(amounts)


@lru_cache(maxsize=256)
def encode_label(label: Label) -> str:
    return to_json(label)


def decode_label(record: str | bytes | None) -> Label | None:
    return Label(*json.loads(record)) if record else None


def open_in(budget: str, holds: Iterable[StoredHold]) -> list[OpenHold]:
    return [
        OpenHold(hold.estimate.model, hold.estimate.step, amount)
        for hold in holds
        for key, amount in hold.amounts
        if key == budget
    ]


class Overdue:
    """Holds whose lease has ended but that are still stored as open.

    Only writes lapse holds. Reads show what that will give, so they need no right to write.
    """

    def __init__(self, records: Iterable[str | bytes]) -> None:
        self._holds = [decode_hold(record) for record in records]

    def balance(self, account: Account, total: Tally, reserved: int) -> tuple[Tally, int]:
        budget, period = account
        for _, slot, amounts, estimate in self._holds:
            if period in slot.periods:
                reserved -= dict(amounts).get(budget, 0)
            if period in estimate.slot.periods:
                total = total.plus(dict(estimate.tallies).get(budget, Tally()))
        return total, reserved

    def rows(
        self, stored: Iterable[Row], budget: str, first_day: str, last_day: str, descendants: bool
    ) -> list[Row]:
        rows = {row[:5]: row.tally for row in stored}
        for hold in self._holds:
            slot, hourly, _, model, step, tallies, _ = hold.estimate
            for key, tally in tallies:
                wanted = is_within(key, budget) if descendants else key == budget
                if wanted and first_day <= slot.day <= last_day:
                    name = (key, slot.day, slot.hour if hourly else 0, model, step)
                    rows[name] = rows.get(name, Tally()).plus(tally)
        return [Row(*name, tally) for name, tally in rows.items() if any(tally)]

    def budgets(self) -> dict[str, Label | None]:
        return {
            key: None for hold in self._holds for key, tally in hold.estimate.tallies if any(tally)
        }
