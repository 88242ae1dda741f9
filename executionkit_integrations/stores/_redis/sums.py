"""Sums of rows. Redis runs one script at a time, so they are read in short pages."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any
from urllib.parse import unquote

from .._types import Grouping, Row
from .replies import read_tallies
from .requests import row_names
from .scripts import READ, SUMS, Script, decoded

Run = Callable[[Script, Iterable[str], Mapping[str, object]], Any]  # Runs a script in one tree.

_ROWS_AT_ONCE = 10_000
_ROWS_OF_ONE_DAY = 2_000  # Lua can pass only a few thousand arguments at once.


def stored_days(run: Run) -> list[str]:
    names = decoded(run(READ, [], {"query": "dated"}))
    return sorted(name.removeprefix("rows:") for name in names if name.startswith("rows:"))


def sum_rows(
    run: Run,
    budget: str,
    days: Sequence[str],
    *,
    hour: int | None,
    by: Collection[Grouping],
    depth: int | None,
) -> Iterator[Row]:
    """What `Store.sums` gives, for these days."""
    if not days:
        return
    request: dict[str, object] = {
        "days": days,
        "by": dict.fromkeys(by, True),
        "count": min(_ROWS_AT_ONCE // len(days) + 1, _ROWS_OF_ONE_DAY),
    }
    if hour is not None:
        request["hour"] = hour
    if depth is not None:
        request["most_slashes"] = budget.count("/") + depth
    # A row's name is its budget's key, a space and the rest. "!" and "0" follow " " and "/".
    yield from _pages(run, days, request, f"[{budget} ", f"({budget}!")
    if depth != 0:
        yield from _pages(run, days, request, f"[{budget}/", f"({budget}0")


def _pages(
    run: Run, days: Sequence[str], request: dict[str, object], start: str, stop: str
) -> Iterator[Row]:
    while True:
        groups, packed, last = run(SUMS, row_names(days), request | {"start": start, "stop": stop})
        for group, tally in zip(groups.decode().splitlines(), read_tallies(packed), strict=True):
            day, budget, model, step = group.split(" ")
            yield Row(budget, day, unquote(model), unquote(step), tally)
        if last is None:
            return
        start = f"({last.decode()}"
