"""From a store's sums to a report's rows, which add up exactly to the total."""

import heapq
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple, get_args

from .._books.books import Books
from .._values.names import parent_of, path_of, root_of
from .._values.periods import days_of
from .._values.usage import Tally, sum_of
from ..stores._types import Grouping, Row
from .arguments import Days, Query
from .budgets import CurrentPeriod

NOT_ITEMIZED = "(not itemized)"

Names = tuple[str, ...]  # A row's model, step, budget or day, in the order of `by`.
Sums = dict[Names, Tally]


class Breakdown(NamedTuple):
    by: Names
    rows: list[tuple[Names, Tally]]
    total: Tally
    covers: str  # The time that it covers, in words. It is empty for all time.
    has_rest: bool = False  # Whether the last row stands for the rows that `top` left out.


def break_down(books: Books, budgets: Sequence[CurrentPeriod], query: Query) -> Breakdown:
    """Sum budgets of which none is inside another."""
    if len(budgets) == 1 and (ranked := _ranked_by_the_store(books, budgets[0], query)):
        return ranked
    sums: Sums = {}
    not_itemized = Tally()
    for period in budgets:
        if query.days:
            _add_rows(sums, _stored_rows(books, period, query), period.budget, query.by)
        else:
            not_itemized = not_itemized.plus(_add_current_period(sums, books, period, query))

    spent = {names: tally for names, tally in sums.items() if any(tally)}
    kept = _dearest(spent, query.top)
    rows = [(_shown(names, query.by), kept[names]) for names in _in_order(kept, query.by)]
    if any(not_itemized):
        rows.append(((NOT_ITEMIZED,) * len(query.by), not_itemized))
    total = sum_of(spent.values()).plus(not_itemized)

    covers = _covered_time(budgets, query.days)
    left_out = len(spent) + any(not_itemized) - query.top if query.top else 0
    if left_out <= 0:
        return Breakdown(query.by, rows, total, covers)
    rest = ((rest_name(left_out),) * len(query.by), total.minus(sum_of(kept.values())))
    return Breakdown(query.by, [*rows[: query.top], rest], total, covers, has_rest=True)


def rest_name(count: int) -> str:
    return f"({count:,} more)"


def _ranked_by_the_store(books: Books, period: CurrentPeriod, query: Query) -> Breakdown | None:
    """The dearest children, without reading them all. None if that might give other rows."""
    if query.by != ("budget",) or query.days or not query.top or query.depth == 0:
        return None
    key, account = period.budget, period.account
    [balance] = books.read(root_of(key), [account])
    own_rows = _stored_rows(books, period, replace(query, depth=0))
    if sum(row.tally.calls for row in own_rows) < balance.tally.calls:
        return None  # Some of the total is no longer itemized.
    ranking = books.ranking(*account, query.top)
    if not ranking or ranking.children <= query.top or not (ranking.is_flat or query.depth == 1):
        return None
    sums: Sums = {(child,): tally for child, tally in ranking.dearest}
    own_share = balance.tally.minus(ranking.total)
    if any(own_share):
        sums[key,] = own_share
    kept = _dearest(sums, query.top)
    rows = [(_shown(names, query.by), kept[names]) for names in _in_order(kept, query.by)]
    left_out = ranking.children + any(own_share) - query.top
    rows.append(((rest_name(left_out),), balance.tally.minus(sum_of(kept.values()))))
    return Breakdown(query.by, rows, balance.tally, _covered_time([period], None), has_rest=True)


def _stored_rows(books: Books, period: CurrentPeriod, query: Query) -> Iterator[Row]:
    is_this_hour = query.days is None and period.per == "hour"
    wanted = {"day" if name == "month" else name for name in query.by}
    return books.sums(
        root_of(period.budget),
        period.budget,
        *(query.days or days_of(period.slot, period.per)),
        hour=period.slot.hour if is_this_hour else None,
        by=[name for name in get_args(Grouping) if name in wanted],
        depth=query.depth if "budget" in query.by else 0,
    )


def _add_rows(sums: Sums, rows: Iterable[Row], top: str, by: Names) -> Tally:
    """Add each budget's own share, and return the total of the top budget's rows.

    A stored row includes the budget's descendants, so children's rows are taken off their parent.
    """
    of_top = []
    of_children: defaultdict[Names, list[Tally]] = defaultdict(list)
    for row in rows:
        names = _names_of(row, row.budget, by)
        sums[names] = sums[names].plus(row.tally) if names in sums else row.tally
        if row.budget == top:
            of_top.append(row.tally)
        else:
            of_children[_names_of(row, parent_of(row.budget), by)].append(row.tally)
    for names, tallies in of_children.items():
        sums[names] = sums.get(names, Tally()).minus(sum_of(tallies))
    return sum_of(of_top)


def _names_of(row: Row, budget: str, by: Names) -> Names:
    derived = {"budget": budget, "month": row.day[:7]}
    return tuple(derived[name] if name in derived else getattr(row, name) for name in by)


def _add_current_period(sums: Sums, books: Books, period: CurrentPeriod, query: Query) -> Tally:
    """Returns the part of the period's total that the stored rows no longer show."""
    root = root_of(period.budget)
    [before] = books.read(root, [period.account])
    itemized = _add_rows(sums, _stored_rows(books, period, query), period.budget, query.by)
    if itemized.calls >= before.tally.calls:
        return Tally()
    # A settle or a reset may have come between the two reads. The lower of the totals from before
    # and after the rows were read holds neither what was just added nor what was just cleared.
    [after] = books.read(root, [period.account])
    missing = Tally(*map(min, before.tally, after.tally)).minus(itemized)
    return Tally(*(max(figure, 0) for figure in missing))


def _dearest(sums: Sums, count: int | None) -> Sums:
    if count is None:
        return sums
    dearest = heapq.nsmallest(count, sums, key=lambda names: (-sums[names].cost, names))
    return {names: sums[names] for names in dearest}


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


def _covered_time(budgets: Sequence[CurrentPeriod], days: Days | None) -> str:
    if days:
        return days.in_words()
    periods = {
        "This hour" if each.per == "hour" else Days(*days_of(each.slot, each.per)).in_words()
        for each in budgets
    }
    return "Each budget's current period" if len(periods) > 1 else "".join(periods)
