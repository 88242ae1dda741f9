"""A table as aligned text."""

import unicodedata
from collections.abc import Iterable

from .table import Bars, Column, Table, Words, visible

_BAR_WIDTH = 16
_WIDEST_NAME = 64
_GAP = "  "
_LEFT_TO_RIGHT_MARK = "\u200e"

# A bar's pale, full and empty cells, and a rule. Old code pages lack the first set.
_DRAWING, _ASCII_DRAWING = ("▒", "█", "░", "─"), ("=", "#", ".", "-")


def as_text(table: Table, encoding: str) -> str:
    """The result holds only what the encoding can write."""
    can_draw = all(char.encode(encoding, "ignore") for char in _DRAWING)
    *ink, dash = _DRAWING if can_draw else _ASCII_DRAWING
    columns = [_draw(column, ink, encoding) for column in table.columns]
    columns = [cells for cells in columns if cells[0]]  # A column of no bars has no width.
    heading, *lines = (_GAP.join(cells).rstrip() for cells in zip(*columns, strict=True))
    rule = dash * len(_GAP.join(cells[0] for cells in columns))
    if table.has_total and len(lines) > 1:
        lines.insert(-1, rule)
    notes = [_writable(visible(note), encoding) for note in table.notes]
    return "\n".join(filter(None, [table.caption, heading, rule, *lines, *notes]))


def _draw(column: Column, ink: list[str], encoding: str) -> list[str]:
    """The heading and the cells, padded to one width."""
    if isinstance(column, Bars):
        cells = ["", *(_bar(column, index, ink) for index in range(len(column.cells)))]
    elif isinstance(column, Words):
        cells = [_name(text, encoding) for text in (column.heading, *column.cells)]
    else:
        cells = [column.heading, *column.cells]
    widths = [_width(cell) for cell in cells]
    widest = max(widths)
    if isinstance(column, Words):
        return [cell + " " * (widest - width) for cell, width in zip(cells, widths, strict=True)]
    return [cell.rjust(widest) for cell in cells]


def _bar(bars: Bars, index: int, ink: list[str]) -> str:
    pale, full, empty = ink
    share = bars.cells[index]
    if share is None:
        return ""
    filled = round(share * _BAR_WIDTH)
    if 0 < share < 1:
        filled = min(max(filled, 1), _BAR_WIDTH - 1)
    if not bars.pale:
        return full * filled + empty * (_BAR_WIDTH - filled)
    # Beside two shades, a third for the empty part would be hard to tell apart.
    return (pale * round(filled * bars.pale[index])).ljust(filled, full).ljust(_BAR_WIDTH)


def _name(text: str, encoding: str) -> str:
    text = _writable(visible(text), encoding)
    if _width(text) > _WIDEST_NAME:
        # Long names tend to differ at their ends, so the middle is cut out.
        half = (_WIDEST_NAME - 3) // 2
        text = f"{_take(text, half)}...{_take(reversed(text), half)[::-1]}"
    if not text.isascii() and any(unicodedata.bidirectional(c) in ("R", "AL") for c in text):
        # Without this mark, a terminal may reverse the figures that follow a right-to-left name.
        text += _LEFT_TO_RIGHT_MARK.encode(encoding, "ignore").decode(encoding)
    return text


def _take(chars: Iterable[str], room: int) -> str:
    taken = []
    for char in chars:
        room -= _width(char)
        if room < 0:
            break
        taken.append(char)
    return "".join(taken)


def _writable(text: str, encoding: str) -> str:
    return text.encode(encoding, "backslashreplace").decode(encoding)


def _width(text: str) -> int:
    """The columns that it takes in a terminal."""
    if text.isascii():
        return len(text)
    return sum(
        2 if unicodedata.east_asian_width(char) in "WF" else 1
        for char in text
        if unicodedata.category(char) not in ("Mn", "Me", "Cf")
    )
