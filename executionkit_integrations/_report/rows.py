"""From a store's rows to a report's, which sum exactly to the total."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from datetime import date, datetime
from typing import NamedTuple

from .._values.names import names_of
from .._values.periods import FIRST_DAY, KINDS, LAST_DAY, Per, Slot, days_of
from .._values.usage import Tally
from ..stores._base import Row, Store

DIMENSIONS = ("model", "step", "budget", "day")
NOT_ITEMIZED = "(not itemized)"

Days = tuple[str, str]  # The first and the last.
Period = tuple[str, Slot, Per | None]  # A budget's key, the present slot, and the budget's `per`.
Names = tuple[str, ...]


class Breakdown(NamedTuple):
    by: Names
    rows: list[tuple[Names, Tally]]
    total: Tally
    covers: str  # The time that it covers, in words; "" for all time.


def check_by(by: object) -> Names:
    names = (by,) if isinstance(by, str) else by
    if not isinstance(names, Sequence):
        raise TypeError(f"by must be a name or a list of names, not {type(by).__name__}.")
    if not names or any(name not in DIMENSIONS for name in names):
        raise ValueError(
            f"by must be 'model', 'step', 'budget' or 'day', or a list of them, not {by!r}."
        )
    return tuple(dict.fromkeys(names))


def check_days(since: object, until: object) -> Days | None:
    if since is None and until is None:
        return None
    first = FIRST_DAY if since is None else _day(since, "since")
    last = LAST_DAY if until is None else _day(until, "until")
    if first > last:
        raise ValueError(f"since ({first}) is after until ({last}). Swap them.")
    return first, last


def break_down(store: Store, budgets: Sequence[Period], by: Names, days: Days | None) -> Breakdown:
    """Sum budgets that do not overlap: over these days, or else each over its current period."""
    sums: defaultdict[Names, Tally] = defaultdict(Tally)
    remainder = Tally()
    for key, slot, per in budgets:
        if days:
            rows = store.rows(root_of(key), key, *days, descendants="budget" in by)
        else:
            rows, missing = _current_rows(store, key, slot, per, descendants="budget" in by)
            remainder = remainder.plus(missing)
        for row in _own_shares(rows, key):
            names = tuple(getattr(row, dimension) for dimension in by)
            sums[names] = sums[names].plus(row.tally)
    lines = _in_order(by, {names: tally for names, tally in sums.items() if any(tally)})
    if "budget" in by:
        at = by.index("budget")
        lines = [((*n[:at], path_of(n[at]), *n[at + 1 :]), tally) for n, tally in lines]
    if any(remainder):
        lines.append(((NOT_ITEMIZED,) * len(by), remainder))
    spans = {in_words(days)} if days else {_period_in_words(*each[1:]) for each in budgets}
    covers = "Each budget's current period" if len(spans) > 1 else "".join(spans)
    return Breakdown(by, lines, sum_of([tally for _, tally in lines]), covers)


def sum_of(tallies: Sequence[Tally]) -> Tally:
    return Tally(*map(sum, zip(*tallies, strict=True)))


def root_of(key: str) -> str:
    return key.partition("/")[0]


def parent_of(key: str) -> str:
    return key.rpartition("/")[0]


def path_of(key: str) -> str:
    """A budget's names joined by "/". One that holds a slash or a quote is quoted, as in CSV."""
    return "/".join(
        '"' + name.replace('"', '""') + '"' if "/" in name or '"' in name else name
        for name in names_of(key)
    )


def in_words(days: Days) -> str:
    first, last = days
    if first == FIRST_DAY:
        return "" if last == LAST_DAY else f"Until {last}"
    if last == LAST_DAY:
        return f"Since {first}"
    return first if first == last else f"{first} to {last}"


def _period_in_words(slot: Slot, per: Per | None) -> str:
    return "This hour" if per == "hour" else in_words(days_of(slot, per))


def _day(value: object, argument: str) -> str:
    if isinstance(value, datetime) or not isinstance(value, date | str):
        raise TypeError(
            f"{argument} must be a date or a str such as '2026-01-31', not {type(value).__name__}. "
            "Reports cover whole days."
        )
    try:
        return (date.fromisoformat(value) if isinstance(value, str) else value).isoformat()
    except ValueError:
        raise ValueError(
            f"{argument} must be a date written as YYYY-MM-DD, not {value!r:.40}."
        ) from None


def _current_rows(
    store: Store, key: str, slot: Slot, per: Per | None, *, descendants: bool
) -> tuple[list[Row], Tally]:
    """The rows of the current period, and the part of its total that they no longer show."""
    root, accounts = root_of(key), [(key, slot.periods[KINDS.index(per)])]
    [(before, _)] = store.read(root, accounts)
    rows = store.rows(root, key, *days_of(slot, per), descendants=descendants)
    if per == "hour":
        rows = [row for row in rows if row.hour == slot.hour]
    itemized = sum_of([row.tally for row in rows if row.budget == key])
    if itemized.calls >= before.calls:
        return rows, Tally()
    # A settle or a reset between the reads must not pass for rows that were dropped.
    [(after, _)] = store.read(root, accounts)
    missing = Tally(*map(min, before, after)).minus(itemized)
    return rows, Tally(*(max(figure, 0) for figure in missing))


def _own_shares(rows: list[Row], top: str) -> Iterator[Row]:
    """A budget's rows include its children's, so each child's row is taken off its parent."""
    for row in rows:
        yield row
        if row.budget != top:
            yield row._replace(budget=parent_of(row.budget), tally=Tally().minus(row.tally))


def _in_order(by: Names, sums: dict[Names, Tally]) -> list[tuple[Names, Tally]]:
    """Grouped by each dimension in turn: days in order, and anything else dearest first."""
    costs: Counter[Names] = Counter()
    for names, tally in sums.items():
        for depth, dimension in enumerate(by, 1):
            if dimension != "day":
                costs[names[:depth]] += tally.cost

    def rank(names: Names) -> list[tuple[int, str]]:
        return [(-costs[names[:depth]], name) for depth, name in enumerate(names, 1)]

    return [(names, sums[names]) for names in sorted(sums, key=rank)]
