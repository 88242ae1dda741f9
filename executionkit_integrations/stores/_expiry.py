"""When a period's total may be dropped, and what a reset covers. The same in every store."""

from datetime import UTC, date, datetime, time, timedelta
from functools import lru_cache

from .._values.periods import ALL_TIME, Per, Slot, days_of

# A week, and a day more because a period's id does not say its time zone.
_GRACE = 8 * 86400

# Storing something new drops up to this many old things, so no call pays for a whole day's.
DROPS_AT_ONCE = 500


@lru_cache(maxsize=256)
def drop_time(period: str) -> int | None:
    """When this period's totals and claims may go, in seconds since the epoch."""
    if period == ALL_TIME:
        return None
    if period.startswith("H"):
        return int(period[1:]) + _GRACE
    if "W" in period:
        end = date.fromisoformat(period) + timedelta(days=7)
    elif period.count("-") == 1:
        end = (date.fromisoformat(period + "-01") + timedelta(days=31)).replace(day=1)
    else:
        end = date.fromisoformat(period) + timedelta(days=1)
    return int(datetime.combine(end, time(), UTC).timestamp()) + _GRACE


class Span:
    """The period of one kind around a slot."""

    def __init__(self, slot: Slot, per: Per | None) -> None:
        self.first_day, self.last_day = days_of(slot, per)
        self.hour = slot.hour if per == "hour" else None

    def covers(self, day: str, hour: int) -> bool:
        return self.first_day <= day <= self.last_day and self.hour in (None, hour)
