"""What the store holds for the days of some exports, by UTC day and model."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from datetime import UTC, date, datetime, time, timedelta, tzinfo
from fractions import Fraction
from typing import NamedTuple

from .._report.arguments import Days
from .._report.spend import Spend, StoredCall
from .._values.usage import Tally
from .stored import Unreached, account_for, is_only_charges

_ONE_DAY = timedelta(days=1)
_UNNAMED = "an unnamed model"


class OurSpend(NamedTuple):
    # By day and model: the fields of `Tally`, and "searches". Input includes embedding tokens.
    days: defaultdict[date, dict[str, Counter[str]]]
    unknown_days: set[date]  # Those for which only sums in another time zone are left.

    def add(self, day: date, model: str, tally: Tally, searches: int = 0) -> None:
        if not is_only_charges(model, tally):
            sums = self.days[day].setdefault(model or _UNNAMED, Counter())
            sums.update(tally._asdict(), searches=searches, input_tokens=tally.embedding_tokens)


def read_spend(
    budgets: Sequence[tuple[Spend, tzinfo]],
    first: date,
    last: date,
    tolerance: Fraction,
    counting: Callable[[Iterable[StoredCall]], Iterable[StoredCall]],
) -> OurSpend:
    """The journal is read only near these days. Other spend goes by its budget's own dates."""
    ours = OurSpend(defaultdict(dict), set())
    # No time zone is more than a day from UTC.
    first, last = max(first, date.min + _ONE_DAY), min(last, date.max - _ONE_DAY)
    near = Days(str(first - _ONE_DAY), str(last + _ONE_DAY))
    unreached = []
    for spend, zone in budgets:
        for each in account_for(spend, counting(spend._replace(chosen_days=near).calls())):
            if isinstance(each, Unreached):
                unreached.append((each, zone))
                continue
            _, charge, details, tally = each
            searches = sum(reply.usage.searches for reply in details.replies if reply.usage)
            ours.add(
                datetime.fromtimestamp(details.time, UTC).date(), charge.model, tally, searches
            )
    for (day, model, tally), zone in unreached:
        local_day = date.fromisoformat(day)
        ours.add(local_day, model, tally)
        utc_days = _utc_days(local_day, zone)
        if len(utc_days) > 1 and not is_only_charges(model, tally):
            # A few calls, such as one forgotten user's, do no harm on the wrong side of midnight.
            all_calls = ours.days[local_day][model or _UNNAMED]["calls"]
            ours.unknown_days.update(utc_days if tally.calls > tolerance * all_calls else ())
    return ours


def _utc_days(day: date, zone: tzinfo) -> set[date]:
    ends = (datetime.combine(day, moment, zone) for moment in (time.min, time.max))
    return {moment.astimezone(UTC).date() for moment in ends}
