"""A report's rows, which add up exactly to its total, as a table and for export."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from .._values.usage import Tally, sum_of
from .arguments import Query
from .export import figures_of
from .spend import Spend
from .table import Cells, Table, amount, share

MOST_ROWS = 500
NOT_ITEMIZED = "(not itemized)"
TOKEN_HEADINGS = {
    "input_tokens": "tokens in",
    "output_tokens": "tokens out",
    "cache_read_tokens": "cache read",
    "cache_write_tokens": "cache write",
    "reasoning_tokens": "reasoning",
    "embedding_tokens": "embedding",
    "unpriced_tokens": "unpriced",
}

# A row's names, in the order of `by`, and its figures. One that sums others has a single name.
Line = tuple[tuple[Any, ...], Tally]


@dataclass(frozen=True)
class Breakdown:
    query: Query
    covers: str  # The time that it covers, in words. It is empty for all time.
    kept: Sequence[Line]
    count: int  # Of the rows that were kept and those that were left out.
    not_itemized: Tally
    total: Tally

    def lines(self, most_rows: int | None = None) -> list[Line]:
        """The first rows, or all that `top` asked for, and rows for what is left of the total."""
        lines = list(self.kept if self.query.top else self.kept[:most_rows])
        if left_out := self.count - len(lines):
            rest = self.total.minus(self.not_itemized).minus(sum_of(tally for _, tally in lines))
            lines.append(((rest_name(left_out),), rest))
        if any(self.not_itemized):
            lines.append(((NOT_ITEMIZED,), self.not_itemized))
        return lines

    def fields(self) -> Sequence[str]:
        return (*self.query.by, *Tally._fields)

    def dicts(self) -> list[dict[str, Any]]:
        by = self.query.by
        # A single name is repeated, so that no reader takes its row for one with no model or step.
        return [
            dict(zip(by, names * len(by), strict=False)) | figures_of(tally)
            for names, tally in self.lines()
        ]

    def table(self, most_rows: int | None = MOST_ROWS) -> Table:
        whole = self.total.cost or None
        rows = [self._cells(names, tally, whole) for names, tally in self.lines(most_rows)]
        rows.append(self._cells(("total",), self.total, None))
        return Table(rows, self.covers, self.notes(), has_total=True)

    def notes(self) -> list[str]:
        notes = []
        if any(min(tally) < 0 for _, tally in self.lines()):
            notes.append(
                "A negative row takes back what its budget's children count more than once."
            )
        if any(self.not_itemized):
            notes.append(f"{NOT_ITEMIZED} is in the total, but its details are no longer kept.")
        if self.total.unpriced_tokens:
            notes.append("Unpriced tokens had no rate, so the cost leaves them out.")
        return notes

    def _cells(self, names: Sequence[str], tally: Tally, whole: int | None) -> Cells:
        return {
            **{by: name or "(none)" for by, name in zip(self.query.by, names, strict=False)},
            "cost": amount(tally.cost),
            **share("share", tally.cost, whole),
            "calls": tally.calls,
            **{heading: getattr(tally, field) or None for field, heading in TOKEN_HEADINGS.items()},
            "estimated": amount(tally.estimated or None),
        }


def rest_name(count: int) -> str:
    return f"({count:,} more)"


def covered_time(spends: Sequence[Spend]) -> str:
    times = {each.days.in_words() if each.hour is None else "This hour" for each in spends}
    return "Each budget's current period" if len(times) > 1 else "".join(times)
