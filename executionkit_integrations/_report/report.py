"""Where the money went."""

import sys
from collections.abc import Sequence
from decimal import Decimal
from typing import Any

from .._books.books import Books
from .._values.money import to_decimal
from .._values.usage import Tally
from .arguments import BY_CALL, CurrentPeriod, Query
from .calls import CALL_FIELDS, dicts_of_calls, list_calls, table_of_calls
from .export import as_csv, as_json, figures_of
from .html import as_html
from .rows import Breakdown, break_down
from .table import MOST_ROWS, Table, table_of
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
        by = self._breakdown.by
        if by == BY_CALL:
            return dicts_of_calls(self._breakdown)
        return [
            dict(zip(by, names, strict=True)) | figures_of(tally)
            for names, tally in self._breakdown.rows
        ]

    def to_csv(self) -> str:
        """The rows, under a header. No name can act as a formula in a spreadsheet."""
        by = self._breakdown.by
        return as_csv(CALL_FIELDS if by == BY_CALL else [*by, *Tally._fields], self.to_dicts())

    def to_json(self) -> str:
        """A list of the rows. Amounts are strings, so that no reader rounds them."""
        return as_json(self.to_dicts())

    def __repr__(self) -> str:
        # This text is usually printed, and `print` fails on what its stream cannot encode.
        return as_text(tabulate(self._breakdown), getattr(sys.stdout, "encoding", None) or "utf-8")

    def _repr_html_(self) -> str:
        return as_html(tabulate(self._breakdown))


def read_rows(
    books: Books, budgets: Sequence[CurrentPeriod], query: Query, most_calls: int | None = None
) -> Breakdown:
    if query.by == BY_CALL:
        return list_calls(books, budgets, query, most_calls)
    return break_down(books, budgets, query)


def tabulate(breakdown: Breakdown, most_rows: int | None = MOST_ROWS) -> Table:
    return (table_of_calls if breakdown.by == BY_CALL else table_of)(breakdown, most_rows)
