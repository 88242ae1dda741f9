"""Rows as dictionaries, CSV and JSON. Amounts keep every digit."""

import csv
import io
import json
import unicodedata
from collections.abc import Iterable, Sequence
from decimal import Decimal
from typing import Any

from .._values.money import to_decimal
from .._values.usage import Tally
from .table import visible


def figures_of(tally: Tally) -> dict[str, Any]:
    amounts = {"cost": to_decimal(tally.cost), "estimated": to_decimal(tally.estimated)}
    return tally._asdict() | amounts


def as_csv(fields: Sequence[str], rows: Iterable[dict[str, Any]]) -> str:
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(fields)
    writer.writerows([_csv_cell(row[field]) for field in fields] for row in rows)
    return text.getvalue()


def as_json(rows: Iterable[dict[str, Any]]) -> str:
    """One row on each line."""
    encode = json.JSONEncoder(default=_digits).encode
    return "[" + ",".join(f"\n  {encode(row)}" for row in rows) + "\n]"


def _csv_cell(value: object) -> object:
    if isinstance(value, Decimal):
        return _digits(value)
    if not isinstance(value, str):
        return value
    text = visible(value)
    # Spreadsheets run a cell that starts with one of these, or with its full-width form.
    is_formula = unicodedata.normalize("NFKC", text).lstrip().startswith(("=", "+", "-", "@"))
    return f"'{text}" if is_formula else text


def _digits(amount: Decimal) -> str:
    return f"{amount:f}"
