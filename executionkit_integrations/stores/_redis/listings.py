"""Long listings of one tree. Redis runs one script at a time, so they are read in short pages."""

import heapq
from collections.abc import Collection, Iterator, Sequence
from urllib.parse import unquote

from ..._values.periods import slot_of
from ..._values.usage import Tally
from .._format import decode_label, join
from .._types import Grouping, Label, Ranking, Row, is_near
from .encoding import TALLY, fields, read_tallies
from .link import Link
from .scripts import READ, SUMS, Job, row_names

_ROWS_AT_ONCE = 10_000
_FIELDS_AT_ONCE = 2_000  # Of one hash. Lua can pass only a few thousand arguments at once.


def labels(link: Link, root: str, top: str) -> Iterator[tuple[str, Label | None]]:
    for bounds in (_only(top), _below(top)):
        for keys, records in _budget_pages(link, root, "labels", bounds):
            yield from zip(keys, map(decode_label, records.split(b"\n")), strict=True)


def ranking(link: Link, root: str, budget: str, period: str, count: int) -> Ranking:
    slashes = budget.count("/") + 1
    dearest: list[tuple[float, float, str, Sequence[float]]] = []
    children, total, is_flat = 0, Tally(), True
    for keys, packed in _budget_pages(link, root, f"totals:{period}", _below(budget)):
        spenders = [
            pair for pair in zip(keys, TALLY.iter_unpack(packed), strict=True) if any(pair[1])
        ]
        page = {key: numbers for key, numbers in spenders if key.count("/") == slashes}
        is_flat = is_flat and len(page) == len(spenders)
        if page:
            children += len(page)
            columns = zip(*page.values(), strict=True)
            total = total.plus(join([sum(map(int, column)) for column in columns]))
            # A tally starts with the two limbs of its cost.
            dearest += [(-numbers[0], -numbers[1], key, numbers) for key, numbers in page.items()]
            dearest = heapq.nsmallest(count, dearest)
    tallies = [(key, join(list(map(int, numbers)))) for _, _, key, numbers in dearest]
    return Ranking(tallies, children, total, is_flat)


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
        for keys, packed in _budget_pages(link, root, totals, bounds):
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


def _budget_pages(
    link: Link, root: str, name: str, bounds: dict[str, str]
) -> Iterator[tuple[list[str], bytes]]:
    """The keys of the budgets within these bounds, and their fields in the hash of this name."""
    request = {"query": "budgets", "hash": name, "count": _FIELDS_AT_ONCE, **bounds}
    while True:
        lines, joined_fields = link.run(Job(READ, root, ["budgets", name], request))
        keys = lines.decode().splitlines()
        if keys:
            yield keys, joined_fields
        if len(keys) < _FIELDS_AT_ONCE:
            return
        request["start"] = f"({keys[-1]}"


def _only(budget: str) -> dict[str, str]:
    return {"start": f"[{budget}", "stop": f"[{budget}"}


def _below(budget: str) -> dict[str, str]:
    """The bounds of its descendants' keys, and of their rows' names. "0" follows "/"."""
    return {"start": f"[{budget}/", "stop": f"({budget}0"}
