"""The `reconcile` command. It only reads."""

from argparse import Namespace
from collections import defaultdict
from collections.abc import Collection, Sequence
from datetime import date
from fractions import Fraction

from .._accounts.comparison import ALL_MODELS, Compared, add_up, compare
from .._accounts.exports import Export, read_export
from .._accounts.our_spend import OurSpend, read_spend
from .._books.books import Books
from .._report.arguments import ALL_DAYS, Days
from .._report.breakdown import TOKEN_HEADINGS
from .._report.table import Cells, Figure, Table, amount, decimal_places, visible
from .budgets import calendar_of, read_budgets
from .terminal import Progress, show

_THEY_DIFFER = 3
_COUNT_HEADINGS = {"calls": "calls", **TOKEN_HEADINGS}


def reconcile(books: Books, options: Namespace) -> int:
    """Compare the store with a provider's export.

    It reads OpenAI's or Anthropic's usage or cost CSVs, and compares by UTC day and model. It
    exits with 3 if they differ. It never writes, and fetches nothing.
    """
    with Progress("Reading the exports' rows") as progress:
        exports = [read_export(path, progress.counting) for path in options.files]
    first, last = min(each.first for each in exports), max(each.last for each in exports)
    budgets = [
        (budget.spend(books, ALL_DAYS), calendar_of(budget.label).zone)
        for budget in read_budgets(books, options.budget)
    ]
    with Progress("Reading calls") as progress:
        spend = read_spend(budgets, first, last, options.tolerance, progress.counting)
    rows, chosen = compare(exports, spend, options.model or ["*"], options.tolerance)

    differing = [row for row in rows if row.cause]
    by_model = _by_model(rows, f"{_span([first, last])}, in UTC")
    for table in (by_model, _differences(differing), _left_out(rows, chosen, spend, exports)):
        if table.rows:
            # Ours and theirs are easier to compare with the same number of decimals.
            places = decimal_places(cell for row in table.rows for cell in row.values())
            show(table._replace(places=places))
            show("")
    if unknown := [day for day in spend.unknown_days if first <= day <= last]:
        show(f"Days within {_span(unknown)} were not compared, as the journal lacks their calls.")
    if not rows:
        raise ValueError(
            "Nothing could be compared. Check the days that you exported, --budget and --model."
        )
    _show_verdict(rows, len(differing), options.tolerance)
    return _THEY_DIFFER if differing else 0


def _show_verdict(rows: Sequence[Compared], differing: int, tolerance: Fraction) -> None:
    margin = f"{float(tolerance) * 100:g}%"
    verdict = f"agree to within {margin} in all"
    if differing:
        verdict = f"differ by over {margin} in {differing:,} of"
    show(f"They {verdict} {len(rows):,} rows. A row is one day of one model.")
    if not all("cost" in row.theirs for row in rows):
        show("A usage export has no money. To check your rates, add the cost export.")
    if pooled := {name for row in rows if row.name == ALL_MODELS for name in row.our_models}:
        show(f"Rows that name no model were compared with {visible(', '.join(sorted(pooled)))}.")
        show("To choose others, use --model.")


def _by_model(rows: Sequence[Compared], caption: str) -> Table:
    days_of = defaultdict(list)
    for row in rows:
        days_of[row.name].append(row)
    lines: list[Cells] = [
        {"model": name, "days": len(days), **_figures(days)}
        for name, days in sorted(days_of.items())
    ]
    has_counts = any(line[heading] for line in lines for heading in _COUNT_HEADINGS.values())
    return Table(lines, caption, ["Counts are theirs less ours."] * has_counts)


def _differences(rows: Sequence[Compared]) -> Table:
    lines: list[Cells] = [
        {"day": str(row.day), "model": row.name, **_figures([row]), "likely cause": row.cause}
        for row in rows
    ]
    return Table(lines, "Differences")


def _figures(rows: Sequence[Compared]) -> Cells:
    """The costs on both sides, and by how much the counts differ."""
    theirs = [row.theirs["cost"] for row in rows if "cost" in row.theirs]
    cells: Cells = {
        "ours": amount(sum(row.ours["cost"] for row in rows)),
        "theirs": amount(sum(theirs)) if theirs else None,
    }
    for count, heading in _COUNT_HEADINGS.items():
        surplus = sum(row.theirs[count] - row.ours[count] for row in rows if count in row.theirs)
        cells[heading] = Figure(f"{surplus:+,}") if surplus else None
    return cells


def _left_out(
    rows: Sequence[Compared], chosen: Collection[str], spend: OurSpend, exports: Sequence[Export]
) -> Table:
    compared = {(row.day, name) for row in rows for name in row.our_models}
    days_of: defaultdict[tuple[str, str], list[date]] = defaultdict(list)
    for day, models in spend.days.items():
        for model in models:
            if (day, model) in compared:
                continue
            if not any(each.covers(day) for each in exports):
                reason = "outside the export's days"
            elif day in spend.unknown_days:
                reason = "the journal no longer gives their UTC days"
            else:
                reason = "not in the export" if model in chosen else "not in --model"
            days_of[model, reason].append(day)
    lines: list[Cells] = []
    for (model, reason), days in sorted(days_of.items()):
        sums = add_up(spend.days[day][model] for day in days)
        figures: Cells = {"ours": amount(sums["cost"]), "calls": sums["calls"]}
        lines.append({"model": model, "days": _span(days), **figures, "why": reason})
    return Table(lines, "Left out")


def _span(days: Sequence[date]) -> str:
    return Days(str(min(days)), str(max(days))).in_words()
