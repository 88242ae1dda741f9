"""The `report` command. It only reads."""

from argparse import Namespace
from collections.abc import Sequence

from .._books.books import Books
from .._report.breakdown import MOST_ROWS, Breakdown
from .._report.export import as_csv, as_json
from .._report.html import as_html
from .._report.report import read_rows
from .._report.text import as_text
from .budgets import Budget, calendar_named, read_budgets
from .page import overview, page_of
from .terminal import Progress, complain, show
from .tree import Tree


def report(books: Books, options: Namespace) -> None:
    """Show a store's budgets, or where their money went.

    It shows the tree of budgets, each for its current period, or with --by where the money went.
    The store is never created or changed.
    """
    # Only the tree needs more than the top budgets, as the store sums what is below them.
    is_tree = not options.by and options.format != "html"
    with Progress("Reading the store"):
        budgets = read_budgets(books, options.budget, options.depth if is_tree else 0)
        text = _text(books, budgets, options)
    show(text)
    for zone in sorted({budget.label.timezone for budget in budgets if budget.label.per}):
        if not calendar_named(zone):
            complain(f"warning: The time zone {zone!r} is not known here, so UTC was used.")


def _text(books: Books, budgets: Sequence[Budget], options: Namespace) -> str:
    most_rows = None if options.all or options.format in ("csv", "json") else MOST_ROWS
    rows: Breakdown | Tree
    if options.by:
        spends = [budget.spend(books, options.days) for budget in budgets]
        rows = read_rows(spends, options.query, most_rows)
    elif options.format == "html":
        return page_of(overview(books, budgets, options.query, options.days))
    elif options.format == "table" and not budgets:
        return "The store holds no budgets."
    else:
        rows = Tree(books, budgets, options.query, options.days)

    if options.format == "csv":
        return as_csv(rows.fields(), rows.dicts())
    if options.format == "json":
        return as_json(rows.dicts())
    if options.format == "html":
        return page_of(f"<section>{as_html(rows.table(most_rows))}</section>")
    return as_text(rows.table(most_rows))
