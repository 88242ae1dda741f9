"""A table as aligned text, which holds only what standard output can encode."""

import sys
import unicodedata

from .table import Bar, Column, Table, visible

_BAR_WIDTH = 16
_LONGEST_NAME = 64
_GAP = "  "
_LEFT_TO_RIGHT_MARK = "\u200e"

# A bar's pale, full and empty cells, and a rule. Old code pages lack the first set.
_DRAWING, _ASCII_DRAWING = "▒█░─", "=#.-"


def as_text(table: Table) -> str:
    *shades, dash = list(_DRAWING if writable(_DRAWING) == _DRAWING else _ASCII_DRAWING)
    columns = [_padded(column, shades) for column in table.columns()]
    heading, *lines = (_GAP.join(cells).rstrip() for cells in zip(*columns, strict=True))
    rule = dash * _width(_GAP.join(cells[0] for cells in columns))
    if table.has_total and len(lines) > 1:
        lines.insert(-1, rule)
    return "\n".join(filter(None, [table.caption, heading, rule, *lines, *table.notes]))


def writable(text: str, errors: str = "backslashreplace") -> str:
    """`print` fails on what its stream cannot encode, so that is spelled out."""
    encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
    return text.encode(encoding, errors).decode(encoding)


def _padded(column: Column, shades: list[str]) -> list[str]:
    """The heading and the cells, all of one width."""
    cells = [_bar(cell, *shades) if isinstance(cell, Bar) else cell for cell in column.cells]
    cells.insert(0, column.heading)
    if not column.is_words:
        widest = max(map(len, cells))
        return [cell.rjust(widest) for cell in cells]
    names = [_name(cell) for cell in cells]
    widest = max(map(_width, names))
    return [name + " " * (widest - _width(name)) for name in names]


def _bar(bar: Bar, pale: str, full: str, empty: str) -> str:
    filled = round(bar.length * _BAR_WIDTH)
    if 0 < bar.length < 1:
        filled = min(max(filled, 1), _BAR_WIDTH - 1)
    if bar.pale is None:
        return (full * filled).ljust(_BAR_WIDTH, empty)
    # Beside two shades, a third for the empty part would be hard to tell apart.
    return (pale * round(filled * bar.pale)).ljust(filled, full).ljust(_BAR_WIDTH)


def _name(text: str) -> str:
    text = writable(visible(text))
    if len(text) > _LONGEST_NAME:
        # Long names tend to differ at their ends, so the middle is cut out.
        half = (_LONGEST_NAME - 3) // 2
        text = f"{text[:half]}...{text[-half:]}"
    if any(unicodedata.bidirectional(char) in ("R", "AL") for char in text):
        # Without this mark, a terminal may reverse the figures that follow a right-to-left name.
        text += writable(_LEFT_TO_RIGHT_MARK, "ignore")
    return text


def _width(text: str) -> int:
    """The columns that it takes in a terminal."""
    if text.isascii():
        return len(text)
    return sum(
        2 if unicodedata.east_asian_width(char) in "WF" else 1
        for char in text
        if unicodedata.category(char) not in ("Mn", "Me", "Cf")
    )
