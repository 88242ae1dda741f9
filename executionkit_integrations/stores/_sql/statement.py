"""What goes to a database, and what comes back."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from ..._values.names import storable
from .._format import encode_entry
from .._types import Entry

Statement = tuple[str, Mapping[str, Any]]  # With its parameters, of which it need not use all.
Rows = list[tuple[Any, ...]]

# A condition on the rows of `spending`.
IN_TIME = "day BETWEEN $first_day AND $last_day AND ($hour IS NULL OR hour = $hour)"


def each(sqls: Sequence[str], **parameters: Any) -> list[Statement]:
    return [(sql, parameters) for sql in sqls]


class Listing(NamedTuple):
    """The columns that put an entry in the journal."""

    time: int
    run_id: str | None
    record: str | None


def listing_of(entry: Entry) -> Listing:
    details = entry.details
    if details is None:
        return Listing(0, None, None)
    run_id = None if details.run_id is None else indexed_run_id(details.run_id)
    return Listing(microseconds(details.time), run_id, encode_entry(entry))


def microseconds(seconds: float) -> int:
    return round(seconds * 1e6)


def indexed_run_id(run_id: str) -> str:
    return storable(str(run_id)[:64])
