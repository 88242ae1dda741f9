"""Calendar periods in a time zone."""

import time
from datetime import UTC, date, datetime, timedelta, tzinfo
from functools import lru_cache
from typing import Literal, NamedTuple
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

Per = Literal["hour", "day", "week", "month"]

# The order of `Slot.periods`. None is all time.
KINDS: tuple[Per | None, ...] = (None, "month", "week", "day", "hour")
ALL_TIME = "all"
FIRST_DAY, LAST_DAY = "0000-00-00", "9999-99-99"

_QUARTER_HOUR = 900


class Slot(NamedTuple):
    """One local hour, and the periods that it lies in."""

    day: str  # "2026-12-25"
    hour: int  # When the hour began, in seconds since the epoch.
    periods: tuple[str, ...]  # Their ids, in the order of KINDS.

    def period(self, per: Per | None) -> str:
        """The id of the period of this kind that the hour lies in."""
        return self.periods[KINDS.index(per)]


class Calendar:
    """Tells the slot of the present moment in one time zone."""

    def __init__(self, zone: tzinfo) -> None:
        self.zone = zone
        self._latest: dict[float, Slot] = {}  # By the quarter hour that it was worked out for.

    def now(self) -> Slot:
        # Every zone's offsets and clock changes fall on quarter hours.
        quarter = time.time() // _QUARTER_HOUR
        slot = self._latest.get(quarter)
        if slot is None:
            slot = self._slot_at(int(quarter) * _QUARTER_HOUR)
            self._latest = {quarter: slot}
        return slot

    def end_of(self, slot: Slot, per: Per | None) -> datetime | None:
        """When the period of this kind that holds the slot turns."""
        if per is None:
            return None
        if per == "hour":
            moment = slot.hour + _QUARTER_HOUR
            while self._slot_at(moment).hour <= slot.hour:
                moment += _QUARTER_HOUR
        else:
            moment = self._midnight(days_of(slot, per)[1], days_later=1)
        return datetime.fromtimestamp(moment, self.zone)

    def projected(self, spent: int, slot: Slot, per: Per | None) -> int | None:
        """What the period that holds the slot comes to, at the pace so far."""
        end = self.end_of(slot, per)
        if end is None:
            return None
        start = slot.hour if per == "hour" else self._midnight(days_of(slot, per)[0])
        length = int(end.timestamp()) - start
        elapsed = min(max(int(time.time()) - start, 1), length)
        return spent * length // elapsed

    def _midnight(self, day: str, days_later: int = 0) -> int:
        # The trip through a timestamp moves a midnight that the clocks skip.
        local = datetime.fromisoformat(day) + timedelta(days=days_later)
        return int(local.replace(tzinfo=self.zone).timestamp())

    def _slot_at(self, moment: int) -> Slot:
        local = datetime.fromtimestamp(moment, self.zone)
        return slot_of(local.date().isoformat(), moment - local.minute * 60)


def wall_clock() -> float:
    """The time that periods go by, for whatever is compared with them."""
    return time.time()


def slot_of(day: str, hour: int) -> Slot:
    year, week, _ = date.fromisoformat(day).isocalendar()
    return Slot(day, hour, (ALL_TIME, day[:7], f"{year}-W{week:02d}", day, f"H{hour}"))


def days_of(slot: Slot, per: Per | None) -> tuple[str, str]:
    """The first and last day of the period of this kind that holds the slot."""
    if per is None:
        return FIRST_DAY, LAST_DAY
    first = last = date.fromisoformat(slot.day)
    if per == "week":
        first -= timedelta(days=first.weekday())
        last = first + timedelta(days=6)
    elif per == "month":
        first = first.replace(day=1)
        last = (first + timedelta(days=31)).replace(day=1) - timedelta(days=1)
    return first.isoformat(), last.isoformat()


def calendar_for(timezone: object) -> Calendar:
    if isinstance(timezone, tzinfo):
        return Calendar(timezone)
    if not isinstance(timezone, str):
        raise TypeError(f"timezone must be a name or a tzinfo, not {type(timezone).__name__}.")
    return _named_calendar(timezone)


@lru_cache(maxsize=64)
def _named_calendar(name: str) -> Calendar:
    try:
        # UTC needs no zone database, which Windows lacks.
        return Calendar(UTC if name == "UTC" else ZoneInfo(name))
    except (ZoneInfoNotFoundError, ValueError, OSError):
        raise ValueError(
            f"timezone {name!r} is not known. Use a name such as 'Europe/Paris'; "
            "on a system with no zone database, pip install tzdata."
        ) from None
