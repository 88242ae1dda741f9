"""A report by model, step, budget, date or label."""

import heapq
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence

from .._values.names import parent_of, path_of
from .._values.usage import Tally, sum_of
from ..stores._types import Row, is_near
from .arguments import DIMENSIONS, LABEL, Query
from .breakdown import Breakdown, Line, covered_time
from .spend import Spend

Names = tuple[str, ...]  # In the order of `by`.
Sums = dict[Names, Tally]


def break_down(spends: Sequence[Spend], query: Query) -> Breakdown:
    """Sum budgets of which none is inside another."""
    if len(spends) == 1 and (ranked := _ranked_by_the_store(spends[0], query)):
        return ranked
    sums: Sums = defaultdict(Tally)
    not_itemized = Tally()
    for spend in spends:
        before = spend.total()
        itemized = _add_rows(sums, spend, query)
        not_itemized = not_itemized.plus(spend.not_itemized(before, itemized))
    sums = {names: tally for names, tally in sums.items() if any(tally)}
    count, total = len(sums), sum_of(sums.values()).plus(not_itemized)
    if query.top and count >= query.top and any(not_itemized):
        count, not_itemized = count + 1, Tally()  # Its row is one of those that `top` leaves out.
    return Breakdown(query, covered_time(spends), _dearest(sums, query), count, not_itemized, total)


def _ranked_by_the_store(spend: Spend, query: Query) -> Breakdown | None:
    """The dearest children, without reading them all. None if that might give other rows."""
    if query.by != ("budget",) or spend.chosen_days or not query.top or query.depth == 0:
        return None
    total = spend.total()
    if sum(row.tally.calls for row in spend.sums()) < total.calls:
        return None  # Some of the total is no longer itemized.
    ranking = spend.books.ranking(spend.budget, spend.now.period(spend.per), query.top)
    if not ranking or ranking.children <= query.top or not (ranking.is_flat or query.depth == 1):
        return None
    sums: Sums = {(child,): tally for child, tally in ranking.dearest}
    own_share = total.minus(ranking.total)
    if any(own_share):
        sums[spend.budget,] = own_share
    count = ranking.children + any(own_share)
    return Breakdown(query, covered_time([spend]), _dearest(sums, query), count, Tally(), total)


def _add_rows(sums: Sums, spend: Spend, query: Query) -> Tally:
    """Add each budget's own share, and return the total of the top budget's rows.

    A stored row includes the budget's descendants, so children's rows are taken off their parent.
    """
    total = Tally()
    for row, labels in _labelled_rows(spend, query):
        names = _names_of(row, row.budget, labels, query.by)
        sums[names] = sums[names].plus(row.tally)
        if row.budget == spend.budget:
            total = total.plus(row.tally)
        else:
            above = _names_of(row, parent_of(row.budget), labels, query.by)
            sums[above] = sums[above].minus(row.tally)
    return total


def _labelled_rows(spend: Spend, query: Query) -> Iterator[tuple[Row, Mapping[str, str]]]:
    """The store's sums, or else the journal's calls, as only they have labels."""
    depth = query.depth if "budget" in query.by else 0
    if all(name in DIMENSIONS for name in query.by):
        by = ["day" if name == "month" else name for name in query.by]
        yield from ((row, {}) for row in spend.sums(by, depth))
        return
    for entry, charge, details, _ in spend.calls():
        for key, tally in charge.tallies.items():
            if is_near(key, spend.budget, depth):
                yield Row(key, entry.slot.day, charge.model, charge.step, tally), details.labels


def _names_of(row: Row, budget: str, labels: Mapping[str, str], by: Names) -> Names:
    own = {"budget": budget, "model": row.model, "step": row.step, "day": row.day}
    own["month"] = row.day[:7]
    return tuple(own[n] if n in own else labels.get(n.removeprefix(LABEL), "") for n in by)


def _dearest(sums: Sums, query: Query) -> list[Line]:
    """The rows that `top` keeps, as they are shown."""
    if query.top:
        dearest = heapq.nsmallest(query.top, sums, key=lambda names: (-sums[names].cost, names))
        sums = {names: sums[names] for names in dearest}
    return [(_shown(names, query.by), sums[names]) for names in _in_order(sums, query.by)]


def _in_order(sums: Sums, by: Names) -> list[Names]:
    """Grouped by one dimension after another: dates in order, and anything else dearest first."""
    group_costs: Counter[Names] = Counter()
    for names, tally in sums.items():
        for length, dimension in enumerate(by, 1):
            if dimension not in ("day", "month"):
                group_costs[names[:length]] += tally.cost

    def rank(names: Names) -> list[tuple[int, str]]:
        return [(-group_costs[names[:length]], name) for length, name in enumerate(names, 1)]

    return sorted(sums, key=rank)


def _shown(names: Names, by: Names) -> Names:
    return tuple(
        path_of(name) if dimension == "budget" else name
        for dimension, name in zip(by, names, strict=True)
    )
