"""What a table shows, whether it is drawn as text or as HTML."""

from collections.abc import Sequence
from typing import NamedTuple

from .._values.money import format_share, to_decimal
from .rows import NOT_ITEMIZED, Breakdown, sum_of

MOST_ROWS = 500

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
    """A column of users' text, which is yet to be escaped."""

    heading: str
    cells: list[str]


class Figures(NamedTuple):
    heading: str
    cells: list[str]


class Bars(NamedTuple):
    heading: str
    cells: list[float | None]  # From 0 to 1; None for no bar.


Column = Words | Figures | Bars


class Table(NamedTuple):
    caption: str
    columns: Sequence[Column]
    has_total: bool  # Whether the last row is one.
    notes: Sequence[str]


def table_of(breakdown: Breakdown, most_rows: int | None = MOST_ROWS) -> Table:
    by, rows, total, covers = breakdown
    notes = _notes(breakdown)
    blanks = ("",) * (len(by) - 1)
    lines = [
        (
            (NOT_ITEMIZED, *blanks)
            if set(names) == {NOT_ITEMIZED}
            else tuple(name or "(none)" for name in names),
            tally,
        )
        for names, tally in rows
    ]
    if most_rows and len(lines) > most_rows + 1:
        rest = [tally for _, tally in lines[most_rows:]]
        lines[most_rows:] = [((f"({len(rest):,} more)", *blanks), sum_of(rest))]
    costs = [tally.cost for _, tally in lines]
    lines.append((("total", *blanks), total))
    tallies = [tally for _, tally in lines]
    tokens = [
        _tokens(heading, [getattr(tally, field) for tally in tallies])
        for field, heading in _TOKEN_HEADINGS.items()
    ]
    columns: list[Column] = [
        *(Words(name, [names[at] for names, _ in lines]) for at, name in enumerate(by)),
        amounts("cost", [*costs, total.cost]),
        *shares("share", [*((cost, total.cost or None) for cost in costs), (0, None)]),
        Figures("calls", [f"{tally.calls:,}" for tally in tallies]),
        *in_use([*tokens, amounts("estimated", [tally.estimated or None for tally in tallies])]),
    ]
    return Table(covers, columns, True, notes)


def amounts(heading: str, units: Sequence[int | None]) -> Figures:
    """Amounts with the same decimals: four digits of the largest and two of the smallest."""
    sizes = {abs(amount) for amount in units if amount}
    places = 2
    if sizes:
        wanted = max(16 - len(str(max(sizes))), 14 - len(str(min(sizes))))
        while places < wanted and any(size % 10 ** (12 - places) for size in sizes):
            places += 1
    return Figures(heading, ["" if u is None else f"{to_decimal(u):,.{places}f}" for u in units])


def shares(heading: str, pairs: Sequence[tuple[int, int | None]]) -> tuple[Figures, Bars]:
    """Each part of its whole, as a percentage and as a bar. A whole of 0 is used up."""
    ratios = [None if whole is None else part / whole if whole else 1.0 for part, whole in pairs]
    return (
        Figures(heading, ["" if ratio is None else format_share(ratio) for ratio in ratios]),
        Bars("", [None if ratio is None or ratio < 0 else min(ratio, 1.0) for ratio in ratios]),
    )


def visible(text: str) -> str:
    """Spell out control characters, direction marks and whatever else has no glyph."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def in_use(columns: Sequence[Figures]) -> list[Figures]:
    return [column for column in columns if any(column.cells)]


def _tokens(heading: str, counts: Sequence[int]) -> Figures:
    return Figures(heading, [f"{count:,}" if count else "" for count in counts])


def _notes(breakdown: Breakdown) -> list[str]:
    notes = []
    if any(min(tally) < 0 for _, tally in breakdown.rows):
        notes.append("A negative row takes back what its budget's children count more than once.")
    if any(NOT_ITEMIZED in names for names, _ in breakdown.rows[-1:]):
        notes.append(f"{NOT_ITEMIZED} is in the total, but its details are no longer kept.")
    if breakdown.total.unpriced_tokens:
        notes.append("Unpriced tokens had no rate, so the cost leaves them out.")
    return notes
