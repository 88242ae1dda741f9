"""What a report is asked for, checked."""

from collections.abc import Sequence
from datetime import date, datetime
from typing import NamedTuple

from .._values.periods import FIRST_DAY, LAST_DAY

DIMENSIONS = ("model", "step", "budget", "day", "month")
BY_CALL = ("call",)
LABEL = "label:"  # And then the label's name.


class Days(NamedTuple):
    first: str
    last: str

    def in_words(self) -> str:
        """Empty for all time."""
        if self.first == FIRST_DAY:
            return "" if self.last == LAST_DAY else f"Until {self.last}"
        if self.last == LAST_DAY:
            return f"Since {self.first}"
        return self.first if self.first == self.last else f"{self.first} to {self.last}"


ALL_DAYS = Days(FIRST_DAY, LAST_DAY)


class Query(NamedTuple):
    by: tuple[str, ...]
    depth: int | None  # The levels of descendants that get rows. None is all of them.
    top: int | None  # How many of the dearest rows to keep. None is all of them.


def check_query(by: object, depth: object, top: object) -> Query:
    query = Query(_check_by(by), _check_count(depth, "depth", 0), _check_count(top, "top", 1))
    if query.depth is not None and "budget" not in query.by:
        raise ValueError("depth counts levels of budgets, so by must include 'budget'.")
    return query


def _check_by(by: object) -> tuple[str, ...]:
    names = (by,) if isinstance(by, str) else by
    if not isinstance(names, Sequence):
        raise TypeError(f"by must be a name or a list of names, not {type(by).__name__}.")
    if tuple(names) != BY_CALL and not (names and all(map(_is_dimension, names))):
        raise ValueError(
            "by must be 'model', 'step', 'budget', 'day', 'month' or 'label:NAME', or a list of "
            f"them, or 'call' alone, not {by!r}."
        )
    return tuple(dict.fromkeys(names))


def _is_dimension(name: object) -> bool:
    is_label = isinstance(name, str) and name.startswith(LABEL) and name != LABEL
    return is_label or name in DIMENSIONS


def days_between(since: object, until: object) -> Days | None:
    """None if no days were chosen."""
    if since is None and until is None:
        return None
    first = FIRST_DAY if since is None else _check_day(since, "since")
    last = LAST_DAY if until is None else _check_day(until, "until")
    if first > last:
        raise ValueError(f"since ({first}) is after until ({last}). Swap them.")
    return Days(first, last)


def _check_day(value: object, argument: str) -> str:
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


def _check_count(value: object, argument: str, least: int) -> int | None:
    if value is None:
        return None
    if isinstance(value, bool) or not isinstance(value, int):
        raise TypeError(f"{argument} must be a whole number or None, not {type(value).__name__}.")
    if value < least:
        raise ValueError(f"{argument} must be at least {least}, not {value}.")
    return value
