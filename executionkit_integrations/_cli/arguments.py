"""The commands' arguments. All are checked before the store is opened."""

import argparse
import re
from collections.abc import Sequence
from functools import reduce
from typing import NoReturn, TypeAlias

from .._report.arguments import DIMENSIONS, check_query, days_between
from .._values.money import parse_amount, to_units
from .._values.names import MAX_DEPTH, budget_key, check_name
from .terminal import PROGRAM, complain

_Commands: TypeAlias = "argparse._SubParsersAction[_Parser]"


def parse(argv: Sequence[str] | None) -> argparse.Namespace:
    """In the result, `budget` is a key or None, and `amount` is in 1e-12."""
    parser = _Parser(prog=PROGRAM, description="Read what budgets have spent, and change them.")
    parser.set_defaults(new=False)
    commands = parser.add_subparsers(required=True, dest="command", metavar="COMMAND")
    for add_command in (
        _add_report,
        _add_reconcile,
        _add_reprice,
        _add_cap,
        _add_credit,
        _add_forget,
    ):
        add_command(commands)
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
    if options.command == "report":
        options.by = [name for names in options.by for name in names.split(",")]
        by = options.by or "budget"  # The tree also has a row for each budget.
        options.query = check_query(by, options.since, options.until, options.depth, options.top)
    elif options.command == "reprice":
        options.days = days_between(options.since, options.until)
    elif options.command == "reconcile":
        options.tolerance = parse_amount(options.tolerance, "--tolerance")
        if options.tolerance > 1:
            raise ValueError("--tolerance is a share, so at most 1. For 5%, give 0.05.")
    elif options.command == "cap" and options.amount.lower() == "none":
        options.amount = None
    elif options.command in ("cap", "credit"):
        options.amount = to_units(options.amount, "AMOUNT")
    if options.command == "credit" and options.id is not None:
        check_name(options.id, "--id")


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        # argparse quotes a misplaced URL back in the message, and it may hold a password.
        message = re.sub(r"\w+://.*", "<URL>", message, flags=re.DOTALL)
        complain(f"error: {message.removesuffix('.')}. See '{self.prog} --help'.")
        raise SystemExit(2)


def _add_report(commands: _Commands) -> None:
    command = _add_command(
        commands,
        "report",
        usage="STORE [options]",
        summary="show a store's budgets, or where their money went",
        details="Show the tree of budgets in a store, each for its current period, or with --by "
        "where the money went. The store is never created or changed.",
    )
    add = command.add_argument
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


def _add_reconcile(commands: _Commands) -> None:
    command = _add_command(
        commands,
        "reconcile",
        usage="STORE FILE [FILE ...] [options]",
        summary="compare the store with a provider's export",
        details="Compare OpenAI's or Anthropic's usage or cost CSVs with the store, by UTC day and "
        "model. It exits with 3 if they differ. It never writes, and fetches nothing.",
    )
    add = command.add_argument
    add("files", nargs="+", metavar="FILE", help="a CSV file from the provider's console")
    add("--model", action="append", metavar="PATTERN", help="only these models, as in 'gpt-*'")
    add(
        "--tolerance",
        default="0.01",
        metavar="SHARE",
        help="the share by which a figure may differ, beyond rounding to cents (default: 0.01)",
    )


def _add_reprice(commands: _Commands) -> None:
    command = _add_command(
        commands,
        "reprice",
        usage="STORE --rates FILE [options]",
        summary="price stored calls again",
        details="Price stored calls again at a file's rates, beside live workers. Charges, stated "
        "costs and models that the file does not name are left. It is safe to repeat.",
    )
    add = command.add_argument
    add("--rates", required=True, metavar="FILE", help="a TOML file of rates, as for load_rates")
    add("--since", metavar="YYYY-MM-DD", help="the first day")
    add("--until", metavar="YYYY-MM-DD", help="the last day")
    add("--yes", action="store_true", help="do not ask first")


def _add_cap(commands: _Commands) -> None:
    command = _add_command(
        commands,
        "cap",
        usage="STORE AMOUNT --budget NAME [NAME ...] [--new]",
        summary="override a budget's cap",
        details="Replace a budget's max_cost in every process, from its next call.",
    )
    command.add_argument("amount", metavar="AMOUNT", help="0 blocks, and 'none' ends the override")
    _add_new(command)


def _add_credit(commands: _Commands) -> None:
    command = _add_command(
        commands,
        "credit",
        usage="STORE AMOUNT --budget NAME [NAME ...] [--id ID] [--new]",
        summary="give a budget more money",
        details="Raise one budget's cap until its period ends, or for good if it has no period.",
    )
    command.add_argument("amount", metavar="AMOUNT", help="how much more it may spend")
    command.add_argument("--id", help="a ticket's or a payment's id, which counts only once")
    _add_new(command)


def _add_new(command: _Parser) -> None:
    command.add_argument(
        "--new", action="store_true", help="accept a top budget, or a store, that is not in use yet"
    )


def _add_forget(commands: _Commands) -> None:
    command = _add_command(
        commands,
        "forget",
        usage="STORE --budget NAME [NAME ...] [--yes]",
        summary="remove a budget and its descendants",
        details="Remove a budget and its descendants for good. Its ancestors keep their totals.",
    )
    command.add_argument("--yes", action="store_true", help="do not ask first")


def _add_command(
    commands: _Commands, name: str, *, usage: str, summary: str, details: str
) -> _Parser:
    """With the two arguments that every command has."""
    command = commands.add_parser(
        name, usage=f"%(prog)s {usage}", help=summary, description=details
    )
    command.add_argument(
        "store", metavar="STORE", help="a sqlite, redis or postgresql URL, or a SQLite file's path"
    )
    command.add_argument(
        "--budget",
        nargs="+",
        required=name in ("cap", "credit", "forget"),
        default=(),
        metavar="NAME",
        help="one budget: its names from the top down, or its path as a report prints it",
    )
    return command
