"""Long listings of one tree. Redis runs one script at a time, so they are read in short pages."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any
from urllib.parse import unquote

from ..._values.periods import slot_of
from .._types import Grouping, Row, is_near
from .replies import read_tallies
from .requests import row_names
from .scripts import READ, SUMS, Script, decoded

Run = Callable[[Script, Iterable[str], Mapping[str, object]], Any]  # Runs a script in one tree.

_BUDGETS_AT_ONCE = 1000
_ROWS_AT_ONCE = 10_000
_ROWS_OF_ONE_DAY = 2_000  # Lua can pass only a few thousand arguments at once.


def stored_days(run: Run) -> list[str]:
    names = decoded(run(READ, [], {"query": "dated"}))
    return sorted(name.removeprefix("rows:") for name in names if name.startswith("rows:"))


def budget_fields(run: Run, top: str, name: str) -> Iterator[tuple[str, bytes | None]]:
    """The key of `top` and of each descendant, with its field in the hash of this name."""
    for bounds in ({"start": f"[{top}", "stop": f"[{top}"}, _below(top)):
        request = {"query": "budgets", "hash": name, "count": _BUDGETS_AT_ONCE, **bounds}
        while True:
            keys, fields = run(READ, ["budgets", name], request)
            yield from zip(decoded(keys), fields, strict=True)
            if len(keys) < _BUDGETS_AT_ONCE:
                break
            request["start"] = f"({keys[-1].decode()}"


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
    request = _sums_request(budget, days)
    request["by"] = dict.fromkeys(by, True)
    if hour is not None:
        request["hour"] = hour
    if depth is not None:
        request["most_slashes"] = budget.count("/") + depth
    yield from _pages(run, days, request)
    if depth != 0:
        yield from _pages(run, days, request | _below(budget))


def period_that_sums(run: Run, budget: str, days: Sequence[str]) -> str | None:
    """A period whose totals are the sums of these days' rows, in a budget and below it.

    Reading such totals is far quicker than summing. A budget counts every call of its descendants,
    so if no call of its own is outside these days, or has expired, then none of theirs is.
    """
    if not days:
        return None
    first, last = (slot_of(day, 0).periods[:-1] for day in (days[0], days[-1]))
    shortest = [period for period in first if period in last][-1]
    totals = f"totals:{shortest}"
    request = _sums_request(budget, days) | {"total": [totals, budget]}
    _, summed, unfinished, total = run(SUMS, [*row_names(days), totals], request)
    return shortest if summed == total and not unfinished else None


def read_totals(run: Run, budget: str, period: str, depth: int | None) -> Iterator[Row]:
    for key, packed in budget_fields(run, budget, f"totals:{period}"):
        if packed and is_near(key, budget, depth):
            yield Row(key, "", "", "", read_tallies(packed)[0])


def _below(budget: str) -> dict[str, str]:
    """The bounds of its descendants' keys, and of their rows' names. "0" follows "/"."""
    return {"start": f"[{budget}/", "stop": f"({budget}0"}


def _sums_request(budget: str, days: Sequence[str]) -> dict[str, object]:
    """Asks for one sum of a budget's own rows. Their names start with its key and a space."""
    return {
        "days": days,
        "start": f"[{budget} ",
        "stop": f"({budget}!",  # "!" follows " ".
        "count": min(_ROWS_AT_ONCE // len(days) + 1, _ROWS_OF_ONE_DAY),
        "by": {},
    }


def _pages(run: Run, days: Sequence[str], request: dict[str, object]) -> Iterator[Row]:
    while True:
        groups, packed, last, _ = run(SUMS, row_names(days), request)
        for group, tally in zip(groups.decode().splitlines(), read_tallies(packed), strict=True):
            day, budget, model, step = group.split(" ")
            yield Row(budget, day, unquote(model), unquote(step), tally)
        if last is None:
            return
        request = request | {"start": f"({last.decode()}"}
