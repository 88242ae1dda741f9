"""The `reconcile` command. It only reads."""

from argparse import Namespace
from collections import Counter, defaultdict
from collections.abc import Sequence
from datetime import date
from fractions import Fraction

from .._accounts.comparison import Compared, Comparison, compare
from .._accounts.exports import Export, read_export
from .._accounts.our_spend import OurSpend, read_spend
from .._books.books import Books
from .._report.arguments import Days
from .._report.table import Column, Figures, Table, Words, amounts, in_use, visible
from .nodes import calendar_of, label_of
from .terminal import Progress, show
from .tree import top_keys

_THEY_DIFFER = 3
_COUNTS = {
    "calls": "calls",
    "input_tokens": "tokens in",
    "output_tokens": "tokens out",
    "cache_read_tokens": "cache read",
}


def reconcile(books: Books, options: Namespace) -> int:
    exports = [_read(path) for path in options.files]
    first, last = min(each.first for each in exports), max(each.last for each in exports)
    keys = top_keys(books, options.budget)
    zones = {key: calendar_of(label_of(books, key)).zone for key in keys}
    tolerance = Fraction(options.tolerance)
    with Progress("Reading calls") as progress:
        spend = read_spend(books, zones, first, last, tolerance, progress.counting)
    comparison = compare(exports, spend, options.model or ["*"], tolerance)

    rows = comparison.rows
    differing = [row for row in rows if row.cause]
    tables = [_by_model(rows, f"{_span([first, last])}, in UTC"), _differences(differing)]
    for table in [*tables, _left_out(comparison, spend, exports)]:
        if table.columns[0].cells:
            show(table)
            show("")
    if unknown := [day for day in spend.unknown_days if first <= day <= last]:
        show(f"Days within {_span(unknown)} were not compared, as the journal lacks their calls.")
    if not rows:
        raise ValueError(
            "Nothing could be compared. Check the days that you exported, --budget and --model."
        )
    show(_verdict(rows, len(differing), options))
    return _THEY_DIFFER if differing else 0


def _read(path: str) -> Export:
    with Progress("Reading an export's rows") as progress:
        return read_export(path, progress.counting)


def _verdict(rows: Sequence[Compared], differing: int, options: Namespace) -> str:
    margin = f"{float(options.tolerance) * 100:g}%"
    if differing:
        lines = [f"They differ by over {margin} in {differing:,} of {len(rows):,} rows."]
    else:
        lines = [f"They agree to within {margin} in all {len(rows):,} rows."]
    lines[0] += " A row is one day of one model."
    if not all("cost" in row.theirs for row in rows):
        lines.append("A usage export has no money. To check your rates, add the cost export.")
    if pooled := sorted({name for row in rows if row.is_ungrouped for name in row.our_models}):
        lines.append(f"Rows that name no model were compared with {visible(', '.join(pooled))}.")
        lines.append("To choose others, use --model.")
    return "\n".join(lines)


def _by_model(rows: Sequence[Compared], caption: str) -> Table:
    days = Counter(row.name for row in rows)
    totals = {name: Compared(date.min, name, [], Counter(), {}) for name in sorted(days)}
    for row in rows:
        total = totals[row.name]
        total.ours["cost"] += row.ours["cost"]
        for figure, value in row.theirs.items():
            total.theirs[figure] = total.theirs.get(figure, 0) + value
            if figure != "cost":
                total.ours[figure] += row.ours[figure]
    columns = [
        Words("model", list(totals)),
        Figures("days", [str(days[name]) for name in totals]),
        *_figures(list(totals.values())),
    ]
    has_counts = any(column.heading in _COUNTS.values() for column in columns)
    return Table(caption, columns, False, ["Counts are theirs less ours."] * has_counts)


def _differences(rows: Sequence[Compared]) -> Table:
    columns = [
        Words("day", [str(row.day) for row in rows]),
        Words("model", [row.name for row in rows]),
        *_figures(rows),
        Words("likely cause", [row.cause for row in rows]),
    ]
    return Table("Differences", columns, False, ())


def _figures(rows: Sequence[Compared]) -> list[Column]:
    """The costs on both sides, and by how much the counts differ."""

    def surplus(row: Compared, figure: str) -> str:
        difference = row.theirs.get(figure, row.ours[figure]) - row.ours[figure]
        return f"{difference:+,}" if difference else ""

    # One call gives both columns the same number of decimals.
    both = [row.ours["cost"] for row in rows] + [row.theirs.get("cost") for row in rows]
    costs = amounts("", both).cells
    counts = [Figures(head, [surplus(row, name) for row in rows]) for name, head in _COUNTS.items()]
    return [
        Figures("ours", costs[: len(rows)]),
        *in_use([Figures("theirs", costs[len(rows) :]), *counts]),
    ]


def _left_out(comparison: Comparison, spend: OurSpend, exports: Sequence[Export]) -> Table:
    compared = {(row.day, name) for row in comparison.rows for name in row.our_models}
    days: defaultdict[tuple[str, str], list[date]] = defaultdict(list)
    for day, models in spend.days.items():
        for model in models:
            if (day, model) in compared:
                continue
            if not any(each.first <= day <= each.last for each in exports):
                reason = "outside the export's days"
            elif day in spend.unknown_days:
                reason = "the journal no longer gives their UTC days"
            else:
                reason = "not in the export" if model in comparison.chosen else "not in --model"
            days[model, reason].append(day)
    keys = sorted(days)
    sums = [sum((spend.days[day][key[0]] for day in days[key]), Counter[str]()) for key in keys]
    columns: list[Column] = [
        Words("model", [model for model, _ in keys]),
        Words("days", [_span(days[key]) for key in keys]),
        amounts("ours", [each["cost"] for each in sums]),
        Figures("calls", [f"{each['calls']:,}" for each in sums]),
        Words("why", [reason for _, reason in keys]),
    ]
    return Table("Left out", columns, False, ())


def _span(days: Sequence[date]) -> str:
    return Days(str(min(days)), str(max(days))).in_words()
