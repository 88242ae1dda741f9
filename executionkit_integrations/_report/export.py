"""Rows as dictionaries, CSV and JSON. Amounts keep every digit."""

import csv
import io
import json
import re
from collections.abc import Iterable, Sequence
from decimal import Decimal
from typing import Any

from .._values.money import to_decimal
from .._values.usage import Tally
from .table import visible

# A formula begins with one of these signs, or with its full-width or small form.
_SIGNS = r"=+\-@\uff1d\uff0b\uff0d\uff20\ufe66\ufe62\ufe63\ufe6b\u207a\u207c\u208a\u208c"
# Any character may be a separator, except those that ordinary names and paths are made of.
_FORMULA_START = re.compile(rf"(?<![\w./'{_SIGNS}])(?=[{_SIGNS}])")


def figures_of(tally: Tally) -> dict[str, Any]:
    amounts = {"cost": to_decimal(tally.cost), "estimated": to_decimal(tally.estimated)}
    return tally._asdict() | amounts


def as_csv(fields: Sequence[str], rows: Iterable[dict[str, Any]]) -> str:
    text = io.StringIO()
    plain = csv.writer(text, lineterminator="\n")
    quoted = csv.writer(text, lineterminator="\n", quoting=csv.QUOTE_ALL)
    plain.writerow(map(_csv_cell, fields))
    for row in rows:
        cells = [_csv_cell(row[field]) for field in fields]
        # A reader that splits at spaces would otherwise part such a name from its apostrophe.
        writer = quoted if any(cell.startswith("' ") for cell in cells) else plain
        writer.writerow(cells)
    return text.getvalue()


def as_json(rows: Iterable[dict[str, Any]]) -> str:
    """One row on each line."""
    encode = json.JSONEncoder(default=_digits).encode
    return "[" + ",".join(f"\n  {encode(row)}" for row in rows) + "\n]"


def _csv_cell(value: object) -> str:
    if isinstance(value, Decimal):
        return _digits(value)
    if isinstance(value, tuple):
        value = ", ".join(value)
    if isinstance(value, str):
        return _without_formulas(visible(value))
    return "" if value is None else str(value)


def _without_formulas(name: str) -> str:
    """Put an apostrophe wherever a spreadsheet could begin a cell with a formula.

    The spreadsheet chooses the separator, so a cell can also begin in the middle of a name.
    """
    marked = _FORMULA_START.sub("'", name)
    if name.lstrip().startswith("'"):
        return marked
    return re.sub("^( +)'", r"'\1", marked)  # The apostrophe goes before leading spaces.


def _digits(amount: Decimal) -> str:
    return f"{amount:f}"
