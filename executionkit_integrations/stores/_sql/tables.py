"""The tables, which are the same in both databases, and what goes into them.

A budget is its key. An amount is two columns, as limbs.py says. `keep_until` and `lease_end` are in
seconds since the epoch, and `time` is in microseconds.

A counter's `born` is the `position` of its first entry, or null while it holds only reservations.
An entry's share is in a counter only if that was born by the entry's own position. So a reset
erases shares by deleting counters, and rewrites no entry.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from ..._values.names import storable
from .._format import encode_entry
from .._types import Entry
from .limbs import CREDITS, RESERVED, TALLY

Statement = tuple[str, Mapping[str, Any]]  # With its parameters, of which it need not use all.
Rows = list[tuple[Any, ...]]


class Table(NamedTuple):
    key: Sequence[str]
    others: Sequence[str] = ()
    # Each has only the rows in which its last column is set, and so serves only statements that
    # test that column. That leaves a planner no wrong choice to make while a table is still empty.
    indexes: Sequence[Sequence[str]] = ()

    @property
    def columns(self) -> list[str]:
        return [*self.key, *self.others]


BY_AGE = ["keep_until"]
_ROW = ["day", "hour", "model", "step"]

TABLES = {
    "totals": Table(["budget", "period"], ["keep_until", *RESERVED, *TALLY, "born"], [BY_AGE]),
    "spending": Table(["budget", *_ROW], ["keep_until", *TALLY, "born"], [BY_AGE]),
    "steps": Table(["root", "day", "step"], ["keep_until"], [BY_AGE]),
    "credits": Table(["budget", "period"], ["keep_until", *CREDITS], [BY_AGE]),
    "overrides": Table(["budget"], ["cap_high", "cap_low"]),
    "labels": Table(["budget"], ["label"]),
    # The ids of the credits that each budget has had.
    "receipts": Table(["budget", "id"]),
    # The marks of the alerts that have fired.
    "claims": Table(["budget", "period", "name"], ["token", "keep_until"], [BY_AGE]),
    # The open entries.
    "holds": Table(["id"], ["root", "lease_end", "record"], [["root", "lease_end"]]),
    # The other entries, each with the name of its row in `spending`. Each revision gets a new
    # position. `record` is the whole entry, or null if it is not in the journal, as after `forget`.
    "entries": Table(
        ["id"],
        ["revision", "keep_until", "time", *_ROW, "run_id", "record", "position"],
        [BY_AGE, ["run_id"]],
    ),
    # What each entry added to each budget, in the order in which the journal is read. `tally` is
    # null if a correction found the share erased. The row stays, so that `forget` finds the entry.
    "shares": Table(["budget", "time", "id"], ["keep_until", "tally"], [BY_AGE]),
}

LONG_NAMES = ("budget", "root", "model", "step")
_TEXTS = (*LONG_NAMES, "period", "day", "id", "run_id", "name", "token", "label", "record")


def type_of(column: str) -> str:
    """Each database has types of its own for `position` and `tally`."""
    if column in _TEXTS:
        return "text"
    if column in (*TALLY, *RESERVED):
        return "bigint DEFAULT 0"
    return "double precision" if column == "lease_end" else "bigint"


def journal_columns(entry: Entry) -> dict[str, Any]:
    """The values that put an entry in the journal."""
    details = entry.details
    if details is None:
        return {"time": 0, "run_id": None, "record": None}
    run_id = None if details.run_id is None else indexed_run_id(details.run_id)
    return {"time": microseconds(details.time), "run_id": run_id, "record": encode_entry(entry)}


def microseconds(seconds: float) -> int:
    return round(seconds * 1e6)


def indexed_run_id(run_id: str) -> str:
    return storable(str(run_id)[:64])


def each(sqls: Sequence[str], **parameters: Any) -> list[Statement]:
    return [(sql, parameters) for sql in sqls]
