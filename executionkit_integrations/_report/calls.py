"""A report with a row for each call."""

import heapq
from collections.abc import Iterator, Sequence
from datetime import UTC, datetime
from itertools import islice
from typing import Any, NamedTuple

from .._values.money import format_share
from .._values.names import path_of
from .._values.usage import Tally
from .arguments import Query
from .breakdown import MOST_ROWS, Breakdown, Line, covered_time
from .export import figures_of
from .spend import Spend, StoredCall
from .table import Bar, Cells, Figure, Table, amount


class _Call(NamedTuple):
    """A row's names. A row that sums others has only the first."""

    call: str
    time: str = ""
    budget: str = ""
    step: str = ""
    model: str = ""
    after: tuple[str, ...] = ()
    place: int = 0  # Its number in the run. Only the table shows it.


_EXPORTED = _Call._fields[:-1]


def list_calls(spends: Sequence[Spend], query: Query, most_rows: int | None) -> Breakdown:
    """Only the rows that `query.top`, or else `most_rows`, keeps are held in memory."""
    count, total, not_itemized = 0, Tally(), Tally()

    def counted(spend: Spend) -> Iterator[StoredCall]:
        nonlocal count, total, not_itemized
        before, listed = spend.total(), Tally()
        for call in spend.calls():
            count += 1
            listed = listed.plus(call.tally)
            yield call
        missing = spend.not_itemized(before, listed)
        total, not_itemized = total.plus(listed).plus(missing), not_itemized.plus(missing)

    calls = enumerate(heapq.merge(*map(counted, spends), key=lambda call: call.details.time), 1)
    if query.top:
        dearest = heapq.nlargest(query.top, calls, key=lambda each: each[1].tally.cost)
        kept = [_line(place, call) for place, call in sorted(dearest)]
    else:
        kept = [_line(place, call) for place, call in islice(calls, most_rows)]
        for _ in calls:  # The others still count in the total.
            pass
    return _Calls(query, covered_time(spends), kept, count, not_itemized, total)


def _line(place: int, call: StoredCall) -> Line:
    _, charge, details, tally = call
    time = datetime.fromtimestamp(details.time, UTC).isoformat(timespec="microseconds")
    budget = path_of(details.budget) if details.budget else ""
    return (details.id, time, budget, charge.step, charge.model, tuple(details.after), place), tally


class _Calls(Breakdown):
    def fields(self) -> Sequence[str]:
        return (*_EXPORTED, *Tally._fields, "cached_share")

    def dicts(self) -> list[dict[str, Any]]:
        return [
            dict(zip(_EXPORTED, _Call(*names), strict=False))
            | figures_of(tally)
            | {"cached_share": _cached_share(tally)}
            for names, tally in self.lines()
        ]

    def table(self, most_rows: int | None = MOST_ROWS) -> Table:
        """The bars show how the context grew, and which part of it the cache served."""
        lines = [(_Call(*names), tally) for names, tally in self.lines(most_rows)]
        largest = max((tally.input_tokens for call, tally in lines if call.time), default=0)
        days = {call.time[:10] for call, _ in lines if call.time}
        caption = self.covers or (min(days) if len(days) == 1 else "")
        shows_budgets = len({call.budget for call, _ in lines if call.budget}) > 1
        has_cache = self.total.cache_read_tokens > 0

        def cells(call: _Call, tally: Tally, whole: int) -> Cells:
            size, cached = tally.input_tokens, _cached_share(tally)
            return {
                "call": str(call.place or call.call),
                "time (UTC)": call.time[11 if days == {caption} else 0 : 19].replace("T", " "),
                "budget": call.budget if shows_budgets else None,
                "step": call.step,
                "model": call.model,
                "tokens in": size or None,
                "": Bar(size / largest, cached) if size and call.time else None,
                "cached": Figure(format_share(cached)) if size and has_cache else None,
                "tokens out": tally.output_tokens or None,
                "embedding": tally.embedding_tokens or None,
                "unpriced": tally.unpriced_tokens or None,
                "cost": amount(tally.cost),
                "share": Figure(format_share(tally.cost / whole)) if whole else None,
                "estimated": amount(tally.estimated or None),
                "after": ", ".join(dict.fromkeys(call.after)),
            }

        rows = [cells(call, tally, self.total.cost) for call, tally in lines]
        rows.append(cells(_Call("total"), self.total, 0))
        notes = ["The paler part of a bar was read from the cache."] * has_cache + self.notes()
        return Table(rows, caption, notes, has_total=True)


def _cached_share(tally: Tally) -> float:
    return tally.cache_read_tokens / tally.input_tokens if tally.input_tokens else 0.0
