"""The `report` command. It only reads."""

from argparse import Namespace

from .._books.books import Books
from .._report.export import as_csv, as_json
from .._report.report import Report
from .._report.rows import break_down
from .._report.table import MOST_ROWS, table_of
from .terminal import complain, show
from .tree import BudgetTree
from .tree_output import FIELDS, MOST_CHILDREN, dicts_of, table_of_tree


def report(books: Books, options: Namespace) -> None:
    # A breakdown needs only the top budgets' periods, as the store sums what is below them.
    tree = BudgetTree(books, options.budget, depth=0 if options.by else options.query.depth)
    if options.by:
        _show_breakdown(books, tree, options)
    else:
        _show_tree(tree, options)
    for zone in tree.unknown_zones:
        complain(f"warning: The time zone {zone!r} is not known here, so UTC was used.")


def _show_breakdown(books: Books, tree: BudgetTree, options: Namespace) -> None:
    breakdown = break_down(books, tree.tops(), options.query)
    if options.format == "csv":
        show(Report(breakdown).to_csv())
    elif options.format == "json":
        show(Report(breakdown).to_json())
    else:
        show(table_of(breakdown, None if options.all else MOST_ROWS))


def _show_tree(tree: BudgetTree, options: Namespace) -> None:
    query = options.query
    nodes = tree.read(query.days, query.top)
    if options.format == "csv":
        show(as_csv(FIELDS, dicts_of(nodes)))
    elif options.format == "json":
        show(as_json(dicts_of(nodes)))
    elif nodes:
        most_children = None if options.all or query.top else MOST_CHILDREN
        show(table_of_tree(nodes, query.days, most_children))
    else:
        show("The store holds no budgets.")
