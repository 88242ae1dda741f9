"""What the store holds for the days of some exports, by UTC day and model."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping
from datetime import UTC, date, datetime, time, timedelta, tzinfo
from fractions import Fraction
from typing import NamedTuple

from .._books.books import Books
from .._report.arguments import Days
from .._values.periods import FIRST_DAY, LAST_DAY
from .._values.usage import Tally
from .stored import StoredCall, StoredCalls, is_only_charges, sums_by_day_and_model

_ONE_DAY = timedelta(days=1)
_UNNAMED = "an unnamed model"


class OurSpend(NamedTuple):
    # By day and model: the fields of `Tally`, and "searches". Input includes embedding tokens.
    days: defaultdict[date, defaultdict[str, Counter[str]]]
    unknown_days: set[date]  # Those for which only sums in another time zone are left.

    def add(self, day: date, model: str, tally: Tally, searches: int = 0) -> None:
        if is_only_charges(model, tally):
            return
        sums = self.days[day][model or _UNNAMED]
        for figure, value in zip(Tally._fields, tally, strict=True):
            sums[figure] += value
        sums["input_tokens"] += tally.embedding_tokens
        sums["searches"] += searches


def read_spend(
    books: Books,
    zones: Mapping[str, tzinfo],
    first: date,
    last: date,
    tolerance: Fraction,
    counting: Callable[[Iterable[StoredCall]], Iterable[StoredCall]],
) -> OurSpend:
    """It also has the days before and after, but by the budgets' own dates.

    Args:
        zones: The budgets to read, by key.
    """
    spend = OurSpend(defaultdict(lambda: defaultdict(Counter)), set())
    # No time zone is more than a day from UTC.
    first, last = max(first, date.min + _ONE_DAY), min(last, date.max - _ONE_DAY)
    near = Days(str(first - _ONE_DAY), str(last + _ONE_DAY))
    calls = StoredCalls(books, list(zones), near)
    for _, charge, details, tally in counting(calls):
        searches = sum(reply.usage.searches for reply in details.replies if reply.usage)
        spend.add(datetime.fromtimestamp(details.time, UTC).date(), charge.model, tally, searches)
    for (budget, day, model), tally in calls.unreached.items():
        local_day = date.fromisoformat(day)
        spend.add(local_day, model, tally)
        utc_days = _utc_days(local_day, zones[budget])
        if len(utc_days) > 1 and not is_only_charges(model, tally):
            # A few calls, such as one forgotten user's, do no harm on the wrong side of midnight.
            all_calls = spend.days[local_day][model or _UNNAMED]["calls"]
            spend.unknown_days.update(utc_days if tally.calls > tolerance * all_calls else ())
    for budget in zones:
        all_time = sums_by_day_and_model(books, budget, Days(FIRST_DAY, LAST_DAY))
        for (day, model), tally in all_time.items():
            if not near.first <= day <= near.last:
                spend.add(date.fromisoformat(day), model, tally)
    return spend


def _utc_days(day: date, zone: tzinfo) -> set[date]:
    ends = (datetime.combine(day, moment, zone) for moment in (time.min, time.max))
    return {moment.astimezone(UTC).date() for moment in ends}
