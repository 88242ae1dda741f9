"""Where the money went."""

from collections.abc import Sequence
from decimal import Decimal
from typing import Any

from .._values.money import to_decimal
from .arguments import BY_CALL, Query
from .breakdown import Breakdown
from .calls import list_calls
from .export import as_csv, as_json
from .html import as_html
from .spend import Spend
from .sums import break_down
from .text import as_text


class Report:
    """What `CostTracker.report` found. It prints as a table, and as HTML in a notebook."""

    def __init__(self, breakdown: Breakdown) -> None:
        self._breakdown = breakdown

    @property
    def total(self) -> Decimal:
        """The exact sum of the rows' costs."""
        return to_decimal(self._breakdown.total.cost)

    def to_dicts(self) -> list[dict[str, Any]]:
        """For each row: the `by` names, `cost` and `estimated` as Decimal, and the counts."""
        return self._breakdown.dicts()

    def to_csv(self) -> str:
        """The rows, under a header. No name can act as a formula in a spreadsheet."""
        return as_csv(self._breakdown.fields(), self.to_dicts())

    def to_json(self) -> str:
        """A list of the rows. Amounts are strings, so that no reader rounds them."""
        return as_json(self.to_dicts())

    def __repr__(self) -> str:
        return as_text(self._breakdown.table())

    def _repr_html_(self) -> str:
        return as_html(self._breakdown.table())


def read_rows(spends: Sequence[Spend], query: Query, most_calls: int | None = None) -> Breakdown:
    if query.by == BY_CALL:
        return list_calls(spends, query, most_calls)
    return break_down(spends, query)
