"""Long listings of one tree. Redis runs one script at a time, so they are read in short pages."""

from collections.abc import Collection, Iterator, Sequence
from typing import Any
from urllib.parse import unquote

from ..._values.periods import slot_of
from ..._values.usage import Tally
from .._format import decode_label
from .._types import Grouping, Label, Ranking, Row, is_near
from .encoding import fields, read_tallies
from .link import Link
from .scripts import READ, SUMS, Job, row_names

_ROWS_AT_ONCE = 10_000
_FIELDS_AT_ONCE = 2_000  # Of one hash. Lua can pass only a few thousand arguments at once.


def labels(link: Link, root: str, top: str) -> Iterator[tuple[str, Label | None]]:
    for bounds in (_only(top), _below(top)):
        for keys, records in _budget_pages(link, root, "labels", query="labels", **bounds):
            yield from zip(keys, map(decode_label, records.split(b"\n")), strict=False)


def ranking(link: Link, root: str, budget: str, period: str, count: int) -> Ranking:
    request = {"query": "ranking", "parent": budget, "most": count, **_below(budget)}
    dearest: list[tuple[str, Tally]] = []
    children, total, is_flat = 0, Tally(), True
    for page in _budget_pages(link, root, f"totals:{period}", **request):
        keys, tallies, page_children, page_total, is_page_flat = page
        dearest += zip(keys, read_tallies(tallies), strict=True)
        children += page_children
        total = total.plus(*read_tallies(page_total))
        is_flat = is_flat and bool(is_page_flat)
    dearest.sort(key=lambda child: (-child[1].cost, child[0]))
    return Ranking(dearest[:count], children, total, is_flat)


def sums(
    link: Link,
    root: str,
    budget: str,
    first_day: str,
    last_day: str,
    *,
    hour: int | None,
    by: Collection[Grouping],
    depth: int | None,
) -> Iterator[Row]:
    names = map(bytes.decode, link.run(Job(READ, root, ["expiry"], {"query": "dated"})))
    stored_days = (name.removeprefix("rows:") for name in names if name.startswith("rows:"))
    days = sorted(day for day in stored_days if first_day <= day <= last_day)
    if not days:
        return
    request = {
        "days": days,
        "start": f"[{budget} ",  # Its own rows' names start with its key and a space.
        "stop": f"({budget}!",  # "!" follows " ".
        "count": min(_ROWS_AT_ONCE // len(days) + 1, _FIELDS_AT_ONCE),
        "by": dict.fromkeys(by, True),
        **fields(hour=hour, most_slashes=None if depth is None else budget.count("/") + depth),
    }
    job = Job(SUMS, root, row_names(days), request)
    if depth != 0 and not by and hour is None and (totals := _totals_like(link, job, budget, days)):
        yield from _rows_from_totals(link, root, budget, totals, depth)
        return
    yield from _summed_rows(link, job)
    if depth != 0:
        yield from _summed_rows(link, job._replace(request=request | _below(budget)))


def _totals_like(link: Link, job: Job, budget: str, days: Sequence[str]) -> str | None:
    """The name of totals that are the sums of these days' rows, in a budget and below it.

    Reading such totals is far quicker than summing. A budget counts every call of its descendants,
    so if no call of its own is outside these days, or has expired, then none of theirs is.
    """
    first, last = (slot_of(day, 0).periods[:-1] for day in (days[0], days[-1]))
    shortest = [period for period in first if period in last][-1]
    totals = f"totals:{shortest}"
    request = {**job.request, "total": [totals, budget]}
    _, summed, unfinished, total = link.run(Job(SUMS, job.root, [*job.names, totals], request))
    return totals if summed == total and not unfinished else None


def _rows_from_totals(
    link: Link, root: str, budget: str, totals: str, depth: int | None
) -> Iterator[Row]:
    for bounds in (_only(budget), _below(budget)):
        for keys, packed in _budget_pages(link, root, totals, query="totals", **bounds):
            for key, tally in zip(keys, read_tallies(packed), strict=True):
                if is_near(key, budget, depth):
                    yield Row(key, "", "", "", tally)


def _summed_rows(link: Link, job: Job) -> Iterator[Row]:
    while True:
        groups, packed, last, _ = link.run(job)
        for group, tally in zip(groups.decode().splitlines(), read_tallies(packed), strict=True):
            day, budget, model, step = group.split(" ")
            yield Row(budget, day, unquote(model), unquote(step), tally)
        if last is None:
            return
        job = job._replace(request={**job.request, "start": f"({last.decode()}"})


def _budget_pages(link: Link, root: str, name: str, **request: object) -> Iterator[list[Any]]:
    """A query's replies for the hash of this name. Each starts with some budgets' keys."""
    request |= {"hash": name, "count": _FIELDS_AT_ONCE}
    while True:
        last, keys, *rest = link.run(Job(READ, root, ["budgets", name], request))
        yield [keys.decode().splitlines(), *rest]
        if last is None:
            return
        request["start"] = f"({last.decode()}"


def _only(budget: str) -> dict[str, str]:
    return {"start": f"[{budget}", "stop": f"[{budget}"}


def _below(budget: str) -> dict[str, str]:
    """The bounds of its descendants' keys, and of their rows' names. "0" follows "/"."""
    return {"start": f"[{budget}/", "stop": f"({budget}0"}
