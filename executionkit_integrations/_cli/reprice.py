"""The `reprice` command."""

import warnings
from argparse import Namespace
from collections import Counter
from collections.abc import Mapping
from itertools import islice

from .._accounts.repricing import Repricing
from .._accounts.stored import StoredCalls, is_only_charges
from .._books.books import Books
from .._pricing.rates import Rates
from .._pricing.rates_file import load_rates
from .._report.arguments import ALL_DAYS, Days
from .._report.table import Figures, Table, Words, amounts, in_use
from .terminal import Progress, complain, confirm, show
from .tree import top_keys

_REVISIONS_AT_ONCE = 100
_UNREACHED = "the journal no longer reaches them"


def reprice(books: Books, options: Namespace) -> None:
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
    calls = StoredCalls(books, top_keys(books, options.budget), days)
    repricing = Repricing(rates)
    with Progress("Repricing calls" if writes else "Reading calls") as progress:
        revisions = repricing.revisions(progress.counting(calls))
        while batch := list(islice(revisions, _REVISIONS_AT_ONCE)):
            if writes:
                books.rewrite(batch)
    if options.yes or not writes:
        show(_table(repricing, calls, days))
        for warning in sorted(repricing.warnings):
            complain(f"warning: {warning}")
    return repricing.changed


def _table(repricing: Repricing, calls: StoredCalls, days: Days) -> Table:
    sums, lost_days = repricing.sums, set()
    for (_, day, model), tally in calls.unreached.items():
        reason = "charges" if is_only_charges(model, tally) else _UNREACHED
        sums[model, reason].update(calls=tally.calls, before=tally.cost, after=tally.cost)
        if reason == _UNREACHED:
            lost_days.add(day)
    keys = sorted(sums, key=lambda key: (bool(key[1]), -sums[key]["before"], key))
    rows = [*(sums[key] for key in keys), sum(sums.values(), Counter[str]())]
    columns = [
        Words("model", [*(model or "(none)" for model, _ in keys), "total"]),
        Figures("calls", [f"{row['calls']:,}" for row in rows]),
        amounts("before", [row["before"] for row in rows]),
        amounts("after", [row["after"] for row in rows]),
        *in_use([Words("left as they are", [*(reason for _, reason in keys), ""])]),
    ]
    notes = []
    if lost_days:
        lost = Days(min(lost_days), max(lost_days)).in_words()
        notes.append(f"The journal no longer has all the calls of {lost}.")
    return Table(days.in_words(), columns, True, notes)


def _calls(count: int) -> str:
    return f"{count:,} call{'s' * (count != 1)}"
