"""The `report` command. It only reads."""

from argparse import Namespace

from .._books.books import Books
from .._report.export import as_csv, as_json
from .._report.html import as_html
from .._report.report import Report, read_rows, tabulate
from .._report.table import MOST_ROWS, Table
from .page import overview, page_of
from .terminal import Progress, complain, show
from .tree import BudgetTree
from .tree_output import FIELDS, dicts_of, table_of_tree

_MOST_CHILDREN = 20


def report(books: Books, options: Namespace) -> None:
    with Progress("Reading the store"):
        # Only the tree needs more than the top budgets, as the store sums what is below them.
        is_tree = not options.by and options.format != "html"
        tree = BudgetTree(books, options.budget, depth=options.query.depth if is_tree else 0)
        if is_tree:
            content = _tree(tree, options)
        elif options.by:
            content = _breakdown(books, tree, options)
        else:
            content = page_of(overview(books, tree, options.query))
    show(content)
    for zone in tree.unknown_zones:
        complain(f"warning: The time zone {zone!r} is not known here, so UTC was used.")


def _breakdown(books: Books, tree: BudgetTree, options: Namespace) -> str | Table:
    most_rows = None if options.all or options.format in ("csv", "json") else MOST_ROWS
    breakdown = read_rows(books, tree.tops(), options.query, most_rows)
    if options.format == "csv":
        return Report(breakdown).to_csv()
    if options.format == "json":
        return Report(breakdown).to_json()
    table = tabulate(breakdown, most_rows)
    return page_of(f"<section>{as_html(table)}</section>") if options.format == "html" else table


def _tree(tree: BudgetTree, options: Namespace) -> str | Table:
    query = options.query
    is_shortened = options.format == "table" and not (options.all or query.top)
    nodes = tree.read(query.days, _MOST_CHILDREN if is_shortened else query.top)
    if options.format == "csv":
        return as_csv(FIELDS, dicts_of(nodes))
    if options.format == "json":
        return as_json(dicts_of(nodes))
    if not nodes:
        return "The store holds no budgets."
    return table_of_tree(nodes, query.days, offers_all=is_shortened)
