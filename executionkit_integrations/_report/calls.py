"""A report with a row for each call."""

import heapq
from collections.abc import Iterator, Sequence
from datetime import UTC, datetime
from itertools import count, islice
from typing import Any, NamedTuple

from .._books.books import Books
from .._values.money import format_share
from .._values.names import path_of
from .._values.usage import Tally, sum_of
from .arguments import CurrentPeriod, Query
from .export import figures_of
from .rows import (
    NOT_ITEMIZED,
    Breakdown,
    Names,
    covered_time,
    entries_of,
    rest_name,
    total_of,
    unitemized,
)
from .table import (
    Bars,
    Column,
    Figures,
    Table,
    Words,
    amounts,
    in_use,
    lines_of,
    notes_of,
    shares,
    tokens,
)


class _Call(NamedTuple):
    """A row's names. A row that stands for many calls has only the first."""

    call: str
    time: str = ""
    budget: str = ""
    step: str = ""
    model: str = ""
    after: tuple[str, ...] = ()


CALL_FIELDS = (*_Call._fields, *Tally._fields, "cached_share")


def list_calls(
    books: Books, budgets: Sequence[CurrentPeriod], query: Query, most_rows: int | None = None
) -> Breakdown:
    """Only the rows that `query.top`, or else `most_rows`, keeps are held in memory."""
    itemized = not_itemized = Tally()

    def rows_of(period: CurrentPeriod) -> Iterator[tuple[Names, Tally]]:
        nonlocal itemized, not_itemized
        before, listed = total_of(books, period, query), Tally()
        for entry, charge, details in entries_of(books, period, query):
            tally = entry.tallies[period.budget]
            listed = listed.plus(tally)
            time = datetime.fromtimestamp(details.time, UTC).isoformat(timespec="microseconds")
            budget = path_of(details.budget) if details.budget else ""
            yield (details.id, time, budget, charge.step, charge.model, *details.after), tally
        itemized = itemized.plus(listed)
        not_itemized = not_itemized.plus(unitemized(books, period, query, before, listed))

    calls = heapq.merge(*map(rows_of, budgets), key=lambda row: row[0][1])
    places = []
    if query.top:
        dearest = dict(heapq.nlargest(query.top, enumerate(calls, 1), lambda each: each[1][1].cost))
        places = sorted(dearest)
        rows = [dearest[place] for place in places]
    else:
        rows = list(islice(calls, most_rows))
        for _ in calls:  # The others still count in the total.
            pass
    rest = itemized.minus(sum_of(tally for _, tally in rows))
    if rest.calls:
        rows.append(((rest_name(rest.calls),), rest))
    if any(not_itemized):
        rows.append(((NOT_ITEMIZED,), not_itemized))
    total = itemized.plus(not_itemized)
    covers = covered_time(budgets, query.days)
    return Breakdown(query.by, rows, total, covers, bool(rest.calls), places)


def dicts_of_calls(breakdown: Breakdown) -> list[dict[str, Any]]:
    return [
        _call_of(names)._asdict() | figures_of(tally) | {"cached_share": _cached_share(tally)}
        for names, tally in breakdown.rows
    ]


def table_of_calls(breakdown: Breakdown, most_rows: int | None) -> Table:
    """The bars show how the context grew, and which part of it the cache served."""
    lines = lines_of(breakdown, most_rows)
    calls = [_call_of(names) for names, _ in lines]
    tallies = [tally for _, tally in lines]
    sizes = [t.input_tokens if c.time else 0 for c, t in zip(calls, tallies, strict=True)]
    largest, total = max(sizes), breakdown.total
    cached = [_cached_share(tally) for tally in tallies]
    cached_cells = [format_share(_cached_share(t)) if t.input_tokens else "" for t in tallies]
    days = {call.time[:10] for call in calls if call.time}
    caption = breakdown.covers or (min(days) if len(days) == 1 else "")
    shows_days = days != {caption}
    times = [call.time[0 if shows_days else 11 : 19].replace("T", " ") for call in calls]
    budgets = [call.budget for call in calls]
    has_cache = total.cache_read_tokens > 0
    percentages, _ = shares("share", [(t.cost, total.cost or None) for t in tallies[:-1]])
    places = iter(breakdown.places) if breakdown.places else count(1)
    columns: list[Column] = [
        Words("call", [str(next(places)) if call.time else call.call for call in calls]),
        Words("time (UTC)", times),
        Words("budget", budgets if len(set(budgets) - {""}) > 1 else []),
        Words("step", [call.step for call in calls]),
        Words("model", [call.model for call in calls]),
        tokens("input_tokens", tallies),
        Bars("", [size / largest if size else None for size in sizes], cached),
        Figures("cached", cached_cells if has_cache else []),
        tokens("output_tokens", tallies),
        tokens("embedding_tokens", tallies),
        tokens("unpriced_tokens", tallies),
        amounts("cost", [tally.cost for tally in tallies]),
        Figures("share", [*percentages.cells, ""]),
        amounts("estimated", [tally.estimated or None for tally in tallies]),
        Words("after", [", ".join(dict.fromkeys(call.after)) for call in calls]),
    ]
    notes = ["The paler part of a bar was read from the cache."] * has_cache + notes_of(breakdown)
    return Table(caption, in_use(columns), True, notes)


def _call_of(names: Names) -> _Call:
    return _Call._make([*names[:5], names[5:]]) if len(names) > 1 else _Call(names[0])


def _cached_share(tally: Tally) -> float:
    return tally.cache_read_tokens / tally.input_tokens if tally.input_tokens else 0.0
