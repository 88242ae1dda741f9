"""A table as HTML.

Styles are inline, because notebooks drop style sheets. Text takes the page's colours and the
rest is translucent or mid-toned, so it suits light and dark themes alike.
"""

from html import escape

from .table import Bar, Table, visible

_RULE = "1px solid rgba(128,128,128,.5)"
_TABLE = "border-collapse:collapse;font-variant-numeric:tabular-nums"
_ASIDE = "text-align:left;padding:.3em .7em;opacity:.75;color:inherit"
_WORDS = "padding:.3em .7em;text-align:left;white-space:pre;max-width:36em;overflow-x:auto"
_FIGURES = "padding:.3em .7em;text-align:right;white-space:nowrap"


def as_html(table: Table) -> str:
    columns = list(table.columns())

    def row(index: int, style: str = "") -> str:
        cells = (
            f'<td style="{_WORDS if is_words else _FIGURES}{style}">{_content(cells[index])}</td>'
            for _, cells, is_words in columns
        )
        return f"<tr>{''.join(cells)}</tr>"

    headings = "".join(
        f'<th scope="col" style="{_WORDS if is_words else _FIGURES};border-bottom:{_RULE}">'
        f"{escaped(heading)}</th>"
        for heading, _, is_words in columns
    )
    body = "\n".join(map(row, range(len(table.rows) - table.has_total)))
    total = row(-1, f";font-weight:bold;border-top:{_RULE}") if table.has_total else ""
    caption = f'<caption style="caption-side:top;{_ASIDE}">{escaped(table.caption)}</caption>'
    notes = "".join(f'<div style="{_ASIDE}">{escaped(note)}</div>' for note in table.notes)
    # These classes keep a notebook's MathJax from typesetting a name that has dollar signs.
    return (
        f'<div class="tex2jax_ignore mathjax_ignore" style="overflow-x:auto">'
        f'<table style="{_TABLE}">{caption if table.caption else ""}\n'
        f"<thead><tr>{headings}</tr></thead>\n<tbody>{body}</tbody>\n<tfoot>{total}</tfoot>"
        f"</table>{notes}</div>"
    )


def escaped(text: str) -> str:
    return escape(visible(text))


def _content(cell: str | Bar) -> str:
    if isinstance(cell, str):
        return escaped(cell)
    width = max(cell.length, 0.01) if cell.length else 0
    fill = f"linear-gradient(90deg,#a8c7fa {cell.pale:.0%},#3b82f6 0)" if cell.pale else "#3b82f6"
    return (
        '<div style="width:7em;background:rgba(128,128,128,.2)">'
        f'<div style="width:{width:.1%};height:.8em;background:{fill}"></div></div>'
    )
