"""The `reprice` command."""

import warnings
from argparse import Namespace
from collections import Counter
from collections.abc import Mapping
from itertools import islice

from .._accounts.comparison import add_up
from .._accounts.repricing import Repricing
from .._accounts.stored import account_for
from .._books.books import Books
from .._pricing.rates import Rates
from .._pricing.rates_file import load_rates
from .._report.arguments import ALL_DAYS, Days
from .._report.table import Cells, Table, amount
from .budgets import read_budgets
from .terminal import Progress, complain, confirm, show

_REVISIONS_AT_ONCE = 100


def reprice(books: Books, options: Namespace) -> None:
    """Price stored calls again.

    It uses a file's rates, and runs beside live workers. Charges, stated costs and models that
    the file does not name are left. It is safe to repeat.
    """
    with warnings.catch_warnings(record=True, action="always") as caught:
        rates = load_rates(options.rates)
    for warning in caught:
        complain(f"warning: {warning.message}")
    changed = _pass(books, rates, options, writes=options.yes)
    if changed and not options.yes:
        if not confirm(f"Price {_calls(changed)} again?"):
            raise ValueError("Nothing was changed. Answer yes, or add --yes.")
        changed = _pass(books, rates, options, writes=True)
    if changed:
        show(f"Priced {_calls(changed)} again. Give your workers the same rates.")
    else:
        show("No call's price changes.")


def _pass(books: Books, rates: Mapping[str, Rates], options: Namespace, *, writes: bool) -> int:
    """Returns how many calls' prices change. Only a command's first pass shows its table."""
    days = options.days or ALL_DAYS
    repricing = Repricing(rates)
    with Progress("Repricing calls" if writes else "Reading calls") as progress:
        for budget in read_budgets(books, options.budget):
            spend = budget.spend(books, days)
            revisions = repricing.revisions(account_for(spend, progress.counting(spend.calls())))
            while batch := list(islice(revisions, _REVISIONS_AT_ONCE)):
                if writes:
                    books.rewrite(batch)
    if options.yes or not writes:
        show(_table(repricing, days))
        for warning in sorted(repricing.warnings):
            complain(f"warning: {warning}")
    return repricing.changed


def _table(repricing: Repricing, days: Days) -> Table:
    sums = repricing.sums
    in_order = sorted(sums, key=lambda key: (bool(key[1]), -sums[key]["before"], key))
    rows = [_cells(model or "(none)", sums[model, reason], reason) for model, reason in in_order]
    rows.append(_cells("total", add_up(sums.values()), ""))
    notes = []
    if repricing.lost_days:
        lost = Days(min(repricing.lost_days), max(repricing.lost_days)).in_words()
        notes.append(f"The journal no longer has all the calls of {lost}.")
    return Table(rows, days.in_words(), notes, has_total=True)


def _cells(model: str, sums: Counter[str], reason: str) -> Cells:
    costs = {"before": amount(sums["before"]), "after": amount(sums["after"])}
    return {"model": model, "calls": sums["calls"], **costs, "left as they are": reason}


def _calls(count: int) -> str:
    return f"{count:,} call{'s' * (count != 1)}"
