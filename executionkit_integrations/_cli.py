"""The command line. It reads totals, and never creates or changes a store."""

import argparse
import os
import re
import sys
from collections.abc import Sequence
from contextlib import closing
from functools import reduce
from typing import NoReturn

from ._report.export import as_csv, as_json
from ._report.report import Report
from ._report.rows import DIMENSIONS, Days, Names, break_down, check_by, check_days
from ._report.table import MOST_ROWS, table_of, visible
from ._report.text import as_text
from ._report.tree import FIELDS, MOST_CHILDREN, BudgetTree, dicts_of, table_of_tree
from ._values.errors import StoreUnavailableError
from ._values.names import budget_key
from .stores._base import Store
from .stores._open import open_store

_PROGRAM = "executionkit-cost"
_STORE_TIMEOUT = 5.0


def main(argv: Sequence[str] | None = None) -> int:
    """Returns the exit status. Bad arguments exit with 2."""
    parser = _parser()
    options = parser.parse_args(argv)
    try:
        by = check_by(options.by) if options.by else None
        days = check_days(options.since, options.until)
    except ValueError as error:
        parser.error(str(error))
    try:
        url = _url_of(options.store)
        with closing(open_store(url, timeout=_STORE_TIMEOUT, read_only=True)) as store:
            return _write(_report(store, by, days, options))
    except (StoreUnavailableError, ValueError, ImportError) as error:
        _complain(f"error: {error}")
        return 1
    except KeyboardInterrupt:
        return 130


def _url_of(store: str) -> str:
    if os.path.isfile(store):
        return f"sqlite:///{store}"
    if "://" in store:
        return store
    # It is not quoted back, as a URL that lacks its scheme may hold a password.
    raise ValueError(
        "STORE is neither a file nor a URL. Check the path of the SQLite file, "
        "or give a URL such as redis://host:6379."
    )


def _report(store: Store, by: Names | None, days: Days | None, options: argparse.Namespace) -> str:
    tree = BudgetTree(store, reduce(budget_key, options.budget, None))
    text = _breakdown(store, tree, by, days, options) if by else _budgets(tree, days, options)
    for warning in tree.warnings:
        _complain(f"warning: {warning}")
    return text


def _breakdown(
    store: Store, tree: BudgetTree, by: Names, days: Days | None, options: argparse.Namespace
) -> str:
    breakdown = break_down(store, tree.tops(), by, days)
    if options.format == "csv":
        return Report(breakdown).to_csv()
    if options.format == "json":
        return Report(breakdown).to_json()
    return as_text(table_of(breakdown, None if options.all else MOST_ROWS), _encoding())


def _budgets(tree: BudgetTree, days: Days | None, options: argparse.Namespace) -> str:
    nodes = tree.read(days)
    if options.format == "csv":
        return as_csv(FIELDS, dicts_of(nodes))
    if options.format == "json":
        return as_json(dicts_of(nodes))
    if not nodes:
        return "The store holds no budgets."
    return as_text(table_of_tree(nodes, days, None if options.all else MOST_CHILDREN), _encoding())


def _encoding() -> str:
    return sys.stdout.encoding or "utf-8"


def _write(text: str) -> int:
    text = text.removesuffix("\n").encode(_encoding(), "backslashreplace").decode(_encoding())
    try:
        print(text, flush=True)
    except OSError as error:
        # Python flushes once more at exit, which would print a second error.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        if isinstance(error, BrokenPipeError):
            return 0  # The reader, such as `head`, has all that it wants.
        _complain(f"error: The report could not be written: {error.strerror}.")
        return 1
    return 0


def _complain(message: str) -> None:
    print(f"{_PROGRAM}: {visible(message)}", file=sys.stderr)


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        # A misplaced URL is quoted back in the message, and may hold a password.
        message = re.sub(r"\w+://.*", "<URL>", message, flags=re.DOTALL)
        _complain(f"error: {message.removesuffix('.')}. See '{self.prog} --help'.")
        raise SystemExit(2)


def _parser() -> _Parser:
    parser = _Parser(prog=_PROGRAM, description="Read what budgets have spent.")
    report = parser.add_subparsers(required=True, metavar="{report}").add_parser(
        "report",
        usage="%(prog)s STORE [options]",
        help="show a store's budgets, or where their money went",
        description="Show the tree of budgets in a store, each for its current period, or with "
        "--by where the money went. The store is never created or changed.",
    )
    add = report.add_argument
    add("store", metavar="STORE", help="sqlite:///spend.db, that file's path, or redis://host")
    add(
        "--by",
        nargs="+",
        action=_ExtendByCommas,
        metavar="WHAT",
        help=f"break the total down by one or more of: {', '.join(DIMENSIONS)}",
    )
    add("--since", metavar="YYYY-MM-DD", help="the first day, in place of the current period")
    add("--until", metavar="YYYY-MM-DD", help="the last day")
    add(
        "--budget",
        nargs="+",
        default=(),
        metavar="NAME",
        help="only this budget and its children: its names, from the top down",
    )
    add("--format", choices=("table", "csv", "json"), default="table", help="default: table")
    add("--all", action="store_true", help="do not shorten a long table")
    return parser


class _ExtendByCommas(argparse.Action):
    """Takes `--by a b`, `--by a,b` and `--by a --by b` alike."""

    def __call__(
        self,
        parser: argparse.ArgumentParser,
        namespace: argparse.Namespace,
        values: Sequence[str] | None,
        option_string: str | None = None,
    ) -> None:
        namespace.by = [*(namespace.by or ()), *",".join(values or ()).split(",")]
