"""A table as HTML.

Styles are inline, because notebooks drop style sheets. Text takes the page's colours and the
rest is translucent or mid-toned, so it suits light and dark themes alike.
"""

from html import escape

from .table import Bars, Column, Table, Words, visible

_RULE = "1px solid rgba(128,128,128,.5)"
_TABLE = "border-collapse:collapse;font-variant-numeric:tabular-nums"
_ASIDE = "text-align:left;padding:.3em .7em;opacity:.75;color:inherit"
_WORDS = "text-align:left;white-space:pre;max-width:36em;overflow-x:auto"
_FIGURES = "text-align:right;white-space:nowrap"


def as_html(table: Table) -> str:
    columns = table.columns
    headings = "".join(
        f'<th scope="col" style="{_style(column)};border-bottom:{_RULE}">'
        f"{escape(visible(column.heading))}</th>"
        for column in columns
    )
    count = len(columns[0].cells) - (1 if table.has_total else 0)
    body = "\n".join(_row(table, index, "") for index in range(count))
    total = _row(table, count, f";font-weight:bold;border-top:{_RULE}") if table.has_total else ""
    caption = f'<caption style="caption-side:top;{_ASIDE}">{escape(table.caption)}</caption>'
    notes = "".join(f'<div style="{_ASIDE}">{escape(note)}</div>' for note in table.notes)
    # These classes keep a notebook's MathJax from typesetting a name that has dollar signs.
    return (
        f'<div class="tex2jax_ignore mathjax_ignore" style="overflow-x:auto">'
        f'<table style="{_TABLE}">{caption if table.caption else ""}\n'
        f"<thead><tr>{headings}</tr></thead>\n<tbody>{body}</tbody>\n<tfoot>{total}</tfoot>"
        f"</table>{notes}</div>"
    )


def _row(table: Table, index: int, style: str) -> str:
    cells = (
        f'<td style="{_style(column)}{style}">{_content(column, index)}</td>'
        for column in table.columns
    )
    return f"<tr>{''.join(cells)}</tr>"


def _style(column: Column) -> str:
    return f"padding:.3em .7em;{_WORDS if isinstance(column, Words) else _FIGURES}"


def _content(column: Column, index: int) -> str:
    if not isinstance(column, Bars):
        return escape(visible(column.cells[index]))
    share = column.cells[index]
    if share is None:
        return ""
    width = max(share, 0.01) if share else 0
    pale = column.pale[index] if column.pale else 0
    fill = f"linear-gradient(90deg,#a8c7fa {pale:.0%},#3b82f6 0)" if pale else "#3b82f6"
    return (
        '<div style="width:7em;background:rgba(128,128,128,.2)">'
        f'<div style="width:{width:.1%};height:.8em;background:{fill}"></div></div>'
    )
