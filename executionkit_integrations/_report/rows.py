"""From a store's sums to a report's rows, which add up exactly to the total."""

import heapq
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple, get_args

from .._books.books import Books
from .._values.names import parent_of, path_of, root_of
from .._values.periods import days_of
from .._values.usage import Tally, sum_of
from ..stores._types import Charge, Details, Entry, Grouping, Row, is_near
from .arguments import LABEL, CurrentPeriod, Days, Query

NOT_ITEMIZED = "(not itemized)"

Names = tuple[str, ...]  # A row's model, step, budget, date or label, in the order of `by`.
Sums = dict[Names, Tally]
_Labelled = tuple[Row, Mapping[str, str]]


class Breakdown(NamedTuple):
    by: Names
    rows: list[tuple[Names, Tally]]
    total: Tally
    covers: str  # The time that it covers, in words. It is empty for all time.
    has_rest: bool = False  # Whether a row stands for the rows that `top` left out.
    places: Sequence[int] = ()  # In a report by call with `top`, each call's number in the run.


def break_down(books: Books, budgets: Sequence[CurrentPeriod], query: Query) -> Breakdown:
    """Sum budgets of which none is inside another."""
    if len(budgets) == 1 and (ranked := _ranked_by_the_store(books, budgets[0], query)):
        return ranked
    sums: Sums = defaultdict(Tally)
    not_itemized = Tally()
    for period in budgets:
        # The total of chosen days is the sum of their rows, so only the journal can fall short.
        may_fall_short = query.needs_journal or not query.days
        before = total_of(books, period, query) if may_fall_short else Tally()
        itemized = _add_rows(sums, _labelled_rows(books, period, query), period.budget, query.by)
        not_itemized = not_itemized.plus(unitemized(books, period, query, before, itemized))

    spent = {names: tally for names, tally in sums.items() if any(tally)}
    rows = _dearest_rows(spent, query)
    kept = sum_of(tally for _, tally in rows)
    if any(not_itemized):
        rows.append(((NOT_ITEMIZED,) * len(query.by), not_itemized))
    total = sum_of(spent.values()).plus(not_itemized)

    covers = covered_time(budgets, query.days)
    left_out = len(spent) + any(not_itemized) - query.top if query.top else 0
    if left_out <= 0:
        return Breakdown(query.by, rows, total, covers)
    rest = ((rest_name(left_out),) * len(query.by), total.minus(kept))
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
    rows = _dearest_rows(sums, query)
    left_out = ranking.children + any(own_share) - query.top
    rows.append(((rest_name(left_out),), balance.tally.minus(sum_of(tally for _, tally in rows))))
    return Breakdown(query.by, rows, balance.tally, covered_time([period], None), has_rest=True)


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


def entries_of(
    books: Books, period: CurrentPeriod, query: Query
) -> Iterator[tuple[Entry, Charge, Details]]:
    """The journal's calls and charges in the time that the report covers."""
    is_this_hour = query.days is None and period.per == "hour"
    for entry in books.journal(period.budget, *(query.days or days_of(period.slot, period.per))):
        is_in_time = not is_this_hour or entry.row_hour == period.slot.hour
        if is_in_time and entry.charge and entry.details:
            yield entry, entry.charge, entry.details


def total_of(books: Books, period: CurrentPeriod, query: Query) -> Tally:
    root = root_of(period.budget)
    if query.days is None:
        return books.read(root, [period.account])[0].tally
    rows = books.sums(root, period.budget, *query.days, hour=None, by=(), depth=0)
    return sum_of(row.tally for row in rows)


def unitemized(
    books: Books, period: CurrentPeriod, query: Query, total_before: Tally, itemized: Tally
) -> Tally:
    """The part of the total whose details are no longer stored."""
    if itemized.calls >= total_before.calls:
        return Tally()
    # A settle or a reset may have come between the two reads. The lower of the totals from before
    # and after the rows were read holds neither what was just added nor what was just cleared.
    missing = Tally(*map(min, total_before, total_of(books, period, query))).minus(itemized)
    return Tally(*(max(figure, 0) for figure in missing))


def _labelled_rows(books: Books, period: CurrentPeriod, query: Query) -> Iterator[_Labelled]:
    """Rows as the store's sums have them, each with its calls' labels."""
    if not query.needs_journal:
        yield from ((row, {}) for row in _stored_rows(books, period, query))
        return
    depth = query.depth if "budget" in query.by else 0
    for entry, charge, details in entries_of(books, period, query):
        for key, tally in charge.tallies.items():
            if is_near(key, period.budget, depth):
                yield Row(key, entry.slot.day, charge.model, charge.step, tally), details.labels


def _add_rows(sums: Sums, rows: Iterable[_Labelled], top: str, by: Names) -> Tally:
    """Add each budget's own share, and return the total of the top budget's rows.

    A stored row includes the budget's descendants, so children's rows are taken off their parent.
    """
    total = Tally()
    for row, labels in rows:
        names = _names_of(row, row.budget, labels, by)
        sums[names] = sums[names].plus(row.tally)
        if row.budget == top:
            total = total.plus(row.tally)
        else:
            above = _names_of(row, parent_of(row.budget), labels, by)
            sums[above] = sums[above].minus(row.tally)
    return total


def _names_of(row: Row, budget: str, labels: Mapping[str, str], by: Names) -> Names:
    own = {"budget": budget, "model": row.model, "step": row.step, "day": row.day}
    own["month"] = row.day[:7]
    return tuple(own[n] if n in own else labels.get(n.removeprefix(LABEL), "") for n in by)


def _dearest_rows(sums: Sums, query: Query) -> list[tuple[Names, Tally]]:
    """Those that `top` keeps, as they are shown."""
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


def covered_time(budgets: Sequence[CurrentPeriod], days: Days | None) -> str:
    if days:
        return days.in_words()
    periods = {
        "This hour" if each.per == "hour" else Days(*days_of(each.slot, each.per)).in_words()
        for each in budgets
    }
    return "Each budget's current period" if len(periods) > 1 else "".join(periods)
