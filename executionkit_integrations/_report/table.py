"""What a table shows, whether it is drawn as text or as HTML."""

from collections.abc import Sequence
from typing import NamedTuple

from .._values.money import SCALE, format_share, to_decimal
from .._values.usage import Tally, sum_of
from .rows import NOT_ITEMIZED, Breakdown, Names, rest_name

MOST_ROWS = 500

_UNIT_PLACES = 12  # Amounts are in 1e-12.
_TOKEN_HEADINGS = {
    "input_tokens": "tokens in",
    "output_tokens": "tokens out",
    "cache_read_tokens": "cache read",
    "cache_write_tokens": "cache write",
    "reasoning_tokens": "reasoning",
    "embedding_tokens": "embedding",
    "unpriced_tokens": "unpriced",
}


class Words(NamedTuple):
    """A column of users' text, which is yet to be escaped. So is its heading."""

    heading: str
    cells: list[str]


class Figures(NamedTuple):
    heading: str
    cells: list[str]


class Bars(NamedTuple):
    heading: str
    cells: list[float | None]  # From 0 to 1; None for no bar.
    pale: Sequence[float] = ()  # For each bar, the share of it that is drawn paler.


Column = Words | Figures | Bars


class Table(NamedTuple):
    caption: str
    columns: Sequence[Column]
    has_total: bool  # Whether the last row is one.
    notes: Sequence[str]


def table_of(breakdown: Breakdown, most_rows: int | None) -> Table:
    lines = lines_of(breakdown, most_rows)
    tallies = [tally for _, tally in lines]
    total = breakdown.total.cost or None
    row_shares = [(tally.cost, total) for tally in tallies[:-1]]
    counts = [tokens(field, tallies) for field in _TOKEN_HEADINGS]
    estimated = amounts("estimated", [tally.estimated or None for tally in tallies])
    columns: list[Column] = [
        Words(dimension, [_cell(names, index) for names, _ in lines])
        for index, dimension in enumerate(breakdown.by)
    ]
    columns += [
        amounts("cost", [tally.cost for tally in tallies]),
        *shares("share", [*row_shares, (0, None)]),  # The total's line shows no share.
        Figures("calls", [f"{tally.calls:,}" for tally in tallies]),
        *in_use([*counts, estimated]),
    ]
    return Table(breakdown.covers, columns, True, notes_of(breakdown))


def amounts(heading: str, units: Sequence[int | None]) -> Figures:
    """Amounts with the same number of decimals. None is a blank."""
    places = _decimal_places({abs(amount) for amount in units if amount})
    cells = ["" if amount is None else f"{to_decimal(amount):,.{places}f}" for amount in units]
    return Figures(heading, cells)


def tokens(field: str, tallies: Sequence[Tally]) -> Figures:
    counts = [getattr(tally, field) for tally in tallies]
    return Figures(_TOKEN_HEADINGS[field], [f"{count:,}" if count else "" for count in counts])


def rounded(units: int) -> str:
    """Two decimals, or as many as it takes to show two digits of a small amount."""
    places = 2 if abs(units) >= SCALE // 10 else _UNIT_PLACES + 2 - len(str(abs(units)))
    whole, _, fraction = f"{to_decimal(units):,.{places}f}".partition(".")
    return f"{whole}.{fraction.rstrip('0'):0<2}"


def shares(heading: str, pairs: Sequence[tuple[int, int | None]]) -> tuple[Figures, Bars]:
    """Each part of its whole, as a percentage and as a bar."""
    ratios = [None if whole is None else _ratio(part, whole) for part, whole in pairs]
    return (
        Figures(heading, ["" if ratio is None else format_share(ratio) for ratio in ratios]),
        Bars("", [None if ratio is None or ratio < 0 else min(ratio, 1.0) for ratio in ratios]),
    )


def visible(text: str) -> str:
    """Spell out control characters, direction marks and whatever else has no glyph."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def in_use(columns: Sequence[Column]) -> list[Column]:
    return [column for column in columns if any(column.cells)]


def lines_of(breakdown: Breakdown, most_rows: int | None) -> list[tuple[Names, Tally]]:
    """The rows that a table has room for, and the total. A line for many rows has one name."""
    lines = [(n[:1] if set(n) == {NOT_ITEMIZED} else n, tally) for n, tally in breakdown.rows]
    if breakdown.has_rest:
        names, tally = lines.pop()
        lines.append((names[:1], tally))
    elif most_rows and len(lines) > most_rows + 1:
        rest = [tally for _, tally in lines[most_rows:]]
        lines[most_rows:] = [((rest_name(len(rest)),), sum_of(rest))]
    return [*lines, (("total",), breakdown.total)]


def _cell(names: Names, index: int) -> str:
    return names[index] or "(none)" if index < len(names) else ""


def _decimal_places(sizes: set[int]) -> int:
    """Enough for four digits of the largest amount and two of the smallest, but no idle zeros."""
    places = 2
    if not sizes:
        return places
    for_largest = _UNIT_PLACES + 4 - len(str(max(sizes)))
    for_smallest = _UNIT_PLACES + 2 - len(str(min(sizes)))
    while places < max(for_largest, for_smallest):
        if not any(size % 10 ** (_UNIT_PLACES - places) for size in sizes):
            break
        places += 1
    return places


def _ratio(part: int, whole: int) -> float:
    return part / whole if whole else 1.0  # A cap of 0 is used up.


def notes_of(breakdown: Breakdown) -> list[str]:
    notes = []
    if any(min(tally) < 0 for _, tally in breakdown.rows):
        notes.append("A negative row takes back what its budget's children count more than once.")
    if any(NOT_ITEMIZED in names for names, _ in breakdown.rows[-1:]):
        notes.append(f"{NOT_ITEMIZED} is in the total, but its details are no longer kept.")
    if breakdown.total.unpriced_tokens:
        notes.append("Unpriced tokens had no rate, so the cost leaves them out.")
    return notes
