"""The commands' arguments. All are checked before the store is opened."""

import argparse
import inspect
import re
from collections.abc import Callable, Sequence
from fractions import Fraction
from functools import reduce
from typing import NoReturn

from .._report.arguments import DIMENSIONS, LABEL, check_query, days_between
from .._values.money import parse_amount, to_units
from .._values.names import MAX_DEPTH, budget_key, check_name
from ..stores._contract import Access
from .changes import cap, credit, forget
from .reconcile import reconcile
from .report import report
from .reprice import reprice
from .terminal import PROGRAM, complain

# A comma parts two names in `--by` only if a name follows it, as a label's own may have commas.
_BETWEEN_NAMES = re.compile(f",(?={LABEL}|(?:{'|'.join(DIMENSIONS)})(?:,|$))")


def parse(argv: Sequence[str] | None) -> argparse.Namespace:
    """In the result, `run` is the command, `budget` is a key or None, and `amount` is in 1e-12."""
    parser = _parser()
    options = parser.parse_args(argv)
    try:
        _check(options)
    except ValueError as error:
        parser.error(str(error))
    return options


def _check(options: argparse.Namespace) -> None:
    if len(options.budget) > MAX_DEPTH:
        raise ValueError(f"Budgets nest at most {MAX_DEPTH} deep.")
    for name in options.budget:
        check_name(name)
    options.budget = reduce(budget_key, options.budget, None)
    if "since" in options:
        options.days = days_between(options.since, options.until)
    if "by" in options:
        by = [name for names in options.by for name in _BETWEEN_NAMES.split(names)]
        # With no --by, the tree also has a row for each budget.
        options.query = check_query(by or "budget", options.depth, options.top)
    if "tolerance" in options:
        options.tolerance = Fraction(parse_amount(options.tolerance, "--tolerance"))
        if options.tolerance > 1:
            raise ValueError("--tolerance is a share, so at most 1. For 5%, give 0.05.")
    if "amount" in options:
        is_lifted = options.run is cap and options.amount.lower() == "none"
        options.amount = None if is_lifted else to_units(options.amount, "AMOUNT")
    if "id" in options and options.id is not None:
        check_name(options.id, "--id")


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        # argparse quotes a misplaced URL back in the message, and it may hold a password.
        message = re.sub(r"\w+://.*", "<URL>", message, flags=re.DOTALL)
        complain(f"error: {message.removesuffix('.')}. See '{self.prog} --help'.")
        raise SystemExit(2)


def _parser() -> _Parser:
    parser = _Parser(prog=PROGRAM, description="Read what budgets have spent, and change them.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def command(run: Callable[..., object], access: Access, usage: str) -> Callable[..., object]:
        """Its function's docstring is its help. Returns what adds an argument to it."""
        text = inspect.getdoc(run) or ""
        each = commands.add_parser(
            run.__name__, usage=f"%(prog)s {usage}", help=text.partition("\n")[0], description=text
        )
        each.set_defaults(run=run, access=access)
        each.add_argument(
            "store", metavar="STORE", help="a sqlite, redis or postgresql URL, or a SQLite file"
        )
        each.add_argument(
            "--budget",
            nargs="+",
            required=run in (cap, credit, forget),
            default=(),
            metavar="NAME",
            help="one budget: its names from the top down, or its path as a report prints it",
        )
        return each.add_argument

    add = command(report, "read", "STORE [options]")
    add(
        "--by",
        nargs="+",
        action="extend",
        default=[],
        metavar="WHAT",
        help=f"one or more of {', '.join(DIMENSIONS)} and label:NAME; or call, for each call",
    )
    add("--since", metavar="YYYY-MM-DD", help="the first day, in place of the current period")
    add("--until", metavar="YYYY-MM-DD", help="the last day")
    add("--depth", type=int, metavar="N", help="roll budgets up into the first N levels below")
    add("--top", type=int, metavar="N", help="keep the N dearest rows, and one for the rest")
    add(
        "--format",
        choices=("table", "csv", "json", "html"),
        default="table",
        help="html is one page, with charts (default: table)",
    )
    add("--all", action="store_true", help="do not shorten a long table")

    add = command(reconcile, "read", "STORE FILE [FILE ...] [options]")
    add("files", nargs="+", metavar="FILE", help="a CSV file from the provider's console")
    add("--model", action="append", metavar="PATTERN", help="only these models, as in 'gpt-*'")
    add(
        "--tolerance",
        default="0.01",
        metavar="SHARE",
        help="the share by which a figure may differ, beyond rounding to cents (default: 0.01)",
    )

    add = command(reprice, "write", "STORE --rates FILE [options]")
    add("--rates", required=True, metavar="FILE", help="a TOML file of rates, as for load_rates")
    add("--since", metavar="YYYY-MM-DD", help="the first day")
    add("--until", metavar="YYYY-MM-DD", help="the last day")
    add("--yes", action="store_true", help="do not ask first")

    new_help = "accept a top budget, or a store, that is not in use yet"
    add = command(cap, "write", "STORE AMOUNT --budget NAME [NAME ...] [--new]")
    add("amount", metavar="AMOUNT", help="0 blocks, and 'none' ends the override")
    add("--new", dest="access", action="store_const", const="create", help=new_help)

    add = command(credit, "write", "STORE AMOUNT --budget NAME [NAME ...] [--id ID] [--new]")
    add("amount", metavar="AMOUNT", help="how much more it may spend")
    add("--id", help="a ticket's or a payment's id, which counts only once")
    add("--new", dest="access", action="store_const", const="create", help=new_help)

    add = command(forget, "write", "STORE --budget NAME [NAME ...] [--yes]")
    add("--yes", action="store_true", help="do not ask first")
    return parser
