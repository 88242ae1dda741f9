"""Resetting or forgetting a subtree a page at a time, so that calls go on meanwhile."""

import time
from collections.abc import Callable, Iterable, Iterator
from itertools import chain, islice

from ..stores._changes import Change, Check, Lapse, LapsedCount
from ..stores._contract import Store
from ..stores._types import Hold
from . import postings
from .lapses import apply_after_lapses, lapse_overdue, still_lapsed

_PAGE_SECONDS = 0.1
_SMALLEST_PAGE, _LARGEST_PAGE = 8, 200  # In budgets.
_PAUSE_SECONDS = 0.01  # Between pages, so that calls that wait for the store get their turn.


def clear(
    store: Store, root: str, top: str, period: str, clearing: Callable[[list[str]], list[Change]]
) -> None:
    """Apply `clearing`, which clears `period`, to each page of `top` and its descendants.

    An estimate that is cleared here must not be taken back again by its call's late settle,
    so each page also takes its budgets out of the holds that lapsed in the period.
    """
    lapse_overdue(store, root)
    lapsed = {hold.id: hold for hold in store.holds(root, "lapsed")}
    descendants = (key for key, _ in store.budgets(root, top) if key != top)
    for page in _pages(chain([top], descendants)):
        while True:
            affected = _naming(lapsed.values(), set(page), period)
            trimmed = [postings.without(hold, page) for hold in affected]
            checks: list[Check] = [LapsedCount(len(lapsed)), *map(still_lapsed, affected)]
            changes = [*clearing(page), *map(Lapse, trimmed)]
            if apply_after_lapses(store, root, checks, changes).failed is None:
                break
            lapsed = {hold.id: hold for hold in store.holds(root, "lapsed")}
        lapsed.update((hold.id, hold) for hold in trimmed)


def _naming(lapsed: Iterable[Hold], budgets: set[str], period: str) -> list[Hold]:
    """The holds that name one of these budgets, and whose estimate is in this period."""
    return [
        hold
        for hold in lapsed
        if not budgets.isdisjoint(hold.amounts) and period in hold.estimate().slot.periods
    ]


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
