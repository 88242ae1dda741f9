"""What a reset takes out of a budget, and how a subtree is cleared while calls go on."""

import time
from collections.abc import Iterator
from datetime import date, timedelta
from itertools import islice

from .._values.names import root_of
from .._values.periods import KINDS, Per, Slot, days_of, slot_of
from ..stores._contract import Store
from ..stores._types import Clearing, Label, subtree

_PAGE_SECONDS = 0.1
_SMALLEST_PAGE, _LARGEST_PAGE = 8, 200  # In budgets.
_PAUSE_SECONDS = 0.01  # Between pages, so that calls that wait for the store get to it.


def resetting(slot: Slot, per: Per | None) -> Clearing:
    """Clear the period of this kind around a slot. Its spend leaves all the others.

    Its credits leave those that have not ended, as nothing reads the others' credits.
    """
    if per is None:
        return Clearing()
    days = _days_in(slot, per)
    own = slot.period(per)
    # Rows do not account for credits, nor always for hours, so these totals are cleared outright.
    covered = [slot.period("hour")] + ([] if per == "hour" else days)
    credits = {}
    for kind in KINDS[:-1]:
        period = slot.period(kind)
        shared = [day for day in days if period in slot_of(day, 0).periods]
        if per != "hour" and kind and shared == _days_in(slot, kind):
            covered.append(period)
        else:
            # A week can lie across two months. Its days are recent enough to be stored still.
            credits[period] = [own] if shared == days else shared
    return Clearing(
        days={day: slot_of(day, 0).periods[:-1] for day in days},
        hour=slot.hour if per == "hour" else None,
        credits=credits,
        periods=list(dict.fromkeys(covered)),
    )


def stored_budgets(store: Store, top: str) -> Iterator[tuple[str, Label | None]]:
    for keys in subtree(top):
        yield from store.budgets(root_of(top), keys)


def clear(store: Store, top: str, clearing: Clearing) -> None:
    """Clear `top` and its descendants, in pages that are sized by how long the last one took."""
    root, size = root_of(top), _SMALLEST_PAGE
    if clearing.forgets:
        for keys in subtree(top):
            while store.forget_calls(root, keys):
                time.sleep(_PAUSE_SECONDS)
    descendants = (key for key, _ in stored_budgets(store, top) if key != top)
    page = [top, *islice(descendants, size)]
    while True:
        began = time.monotonic()
        store.clear(root, page, clearing)
        size = size * 2 if time.monotonic() - began < _PAGE_SECONDS else size // 2
        size = min(max(size, _SMALLEST_PAGE), _LARGEST_PAGE)
        page = list(islice(descendants, size))
        if not page:
            return
        time.sleep(_PAUSE_SECONDS)


def _days_in(slot: Slot, per: Per) -> list[str]:
    first, last = map(date.fromisoformat, days_of(slot, per))
    return [(first + timedelta(days=n)).isoformat() for n in range((last - first).days + 1)]
