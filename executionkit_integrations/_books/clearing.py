"""What a reset takes out of a budget, and how a subtree is cleared while calls go on."""

import time
from collections.abc import Iterator
from datetime import date, timedelta
from itertools import chain, islice

from .._values.periods import KINDS, Per, Slot, days_of, slot_of
from ..stores._contract import Store
from ..stores._types import Clearing

_PAGE_SECONDS = 0.1
_SMALLEST_PAGE, _LARGEST_PAGE = 8, 200  # In budgets.
_PAUSE_SECONDS = 0.01  # Between pages, so that calls that wait for the store get to it.


def resetting(slot: Slot, per: Per | None) -> Clearing:
    """Clear the period of this kind around a slot. Its spend and credits leave all the others."""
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


def clear(store: Store, root: str, top: str, clearing: Clearing) -> None:
    """Clear `top` and its descendants, a page at a time."""
    descendants = (key for key, _ in store.budgets(root, top) if key != top)
    for page in _pages(chain([top], descendants)):
        store.clear(root, page, clearing)


def forget_calls(store: Store, root: str, top: str) -> None:
    while store.forget_calls(root, top):
        time.sleep(_PAUSE_SECONDS)


def _days_in(slot: Slot, per: Per) -> list[str]:
    first, last = map(date.fromisoformat, days_of(slot, per))
    return [(first + timedelta(days=n)).isoformat() for n in range((last - first).days + 1)]


def _pages(keys: Iterator[str]) -> Iterator[list[str]]:
    """Each page's size follows from how long the caller took over the page before."""
    size = _SMALLEST_PAGE
    page = list(islice(keys, size))
    while page:
        began = time.monotonic()
        yield page
        size = size * 2 if time.monotonic() - began < _PAGE_SECONDS else size // 2
        size = min(max(size, _SMALLEST_PAGE), _LARGEST_PAGE)
        page = list(islice(keys, size))
        if page:
            time.sleep(_PAUSE_SECONDS)
