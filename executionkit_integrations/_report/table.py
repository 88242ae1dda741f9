"""What a table shows, whether it is drawn as text or as HTML."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from decimal import Decimal
from typing import NamedTuple

from .._values.money import format_share, to_decimal


class Figure(str):
    """A number that is already written out."""


class Bar(NamedTuple):
    length: float  # From 0 to 1.
    pale: float | None = None  # In a bar of two shades, the share of it that is paler.


# A str may be a user's text, so whoever draws it must escape it. So may a heading.
# An int is a count, a Decimal is an amount, and None is a blank.
Cell = str | int | Decimal | Figure | Bar | None
Cells = dict[str, Cell]  # One row, by heading.


class Column(NamedTuple):
    heading: str
    cells: list[str | Bar]
    is_words: bool  # Words are aligned to the left, and figures to the right.


class Table(NamedTuple):
    """A row need not have every heading, and a column that is all blank is left out."""

    rows: Sequence[Mapping[str, Cell]]
    caption: str = ""
    notes: Sequence[str] = ()
    has_total: bool = False  # Whether the last row is one.
    places: int | None = None  # The decimals of all amounts. With None, each column has its own.

    def columns(self) -> Iterator[Column]:
        for heading in dict.fromkeys(heading for row in self.rows for heading in row):
            cells = [row.get(heading) for row in self.rows]
            places = self.places or decimal_places(cells)
            written = [_written(cell, places) for cell in cells]
            if any(written):
                yield Column(heading, written, is_words=str in map(type, cells))


def amount(units: int | None) -> Decimal | None:
    return None if units is None else to_decimal(units)


def share(heading: str, part: int, whole: int | None) -> Cells:
    """A percentage and its bar, which has no heading. A whole of 0 is used up."""
    if whole is None:
        return {heading: None, "": None}
    ratio = part / whole if whole else 1.0
    return {heading: Figure(format_share(ratio)), "": Bar(min(ratio, 1)) if ratio >= 0 else None}


def decimal_places(cells: Iterable[Cell]) -> int:
    """Enough for four digits of the largest amount and two of the smallest, but no idle zeros."""
    amounts = [cell for cell in cells if isinstance(cell, Decimal) and cell]
    if not amounts:
        return 2
    magnitudes = [each.adjusted() for each in amounts]
    enough = max(3 - max(magnitudes), 1 - min(magnitudes))
    exact = max(-int(each.as_tuple().exponent) for each in amounts)
    return max(min(enough, exact), 2)


def rounded(units: int) -> Figure:
    """Two decimals, or as many as it takes to show two digits of a small amount."""
    exact = to_decimal(units)
    places = max(2, 1 - exact.adjusted())
    whole, _, fraction = f"{exact:,.{places}f}".partition(".")
    return Figure(f"{whole}.{fraction.rstrip('0'):0<2}")


def visible(text: str) -> str:
    """Spell out control characters, direction marks and whatever else has no glyph."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def _written(cell: Cell, places: int) -> str | Bar:
    if isinstance(cell, Decimal):
        return f"{cell:,.{places}f}"
    if isinstance(cell, int):
        return f"{cell:,}"
    return cell or ""
