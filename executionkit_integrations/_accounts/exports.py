"""OpenAI's and Anthropic's usage and cost exports, summed by UTC day and model."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from datetime import date
from typing import NamedTuple

from .._values.money import SCALE
from .sheet import Cells, Sheet

CENT = SCALE // 100
UNGROUPED = ""  # The name on a row that sums all models.

# By the name of a field of `Tally`. A figure that is absent is not known.
Figures = dict[str, int]
Line = tuple[str, Figures]  # A model's name, a fee's in brackets, or UNGROUPED.

_OPENAI_COUNTS = {
    "calls": "num_model_requests",
    "input_tokens": "input_tokens",
    "output_tokens": "output_tokens",
    "cache_read_tokens": "input_cached_tokens",
}
_ANTHROPIC_INPUTS = tuple(
    f"usage_input_tokens_{kind}"
    for kind in ("no_cache", "cache_write_5m", "cache_write_1h", "cache_read")
)
# As in "gpt-4o, input", "batch api | gpt-4o, output" and "gpt-audio text, cached input".
_LINE_ITEM = re.compile(r"(?:.*\| *)?(?P<model>[^\s,]+)(?: text| audio| image)?(?:,(?P<kind>.*))?")


@dataclass(slots=True)
class Export:
    """It covers the days from `first` to `last`, and the models that its lines name."""

    path: str
    provider: str
    kind: str  # "usage" or "cost".
    first: date = date.max
    last: date = date.min
    is_rounded: bool = True  # Whether every amount is in whole cents.
    # By day and name: the figures, and as "rows" the number of rows that were added up.
    days: defaultdict[date, dict[str, Counter[str]]] = field(
        default_factory=lambda: defaultdict(dict)
    )
    names: set[str] = field(default_factory=set)

    def add(self, day: date, name: str, figures: Figures) -> None:
        self.names.add(name)
        self.days[day].setdefault(name, Counter()).update(figures)

    def renamed(self, new_names: Mapping[str, str]) -> "Export":
        """It leaves out the lines that are given no new name."""
        export = replace(self, days=defaultdict(dict), names=set())
        for day, lines in self.days.items():
            for name, figures in lines.items():
                # OpenAI writes rows of zeros, also ungrouped ones in a grouped export.
                is_zero = not any(value for key, value in figures.items() if key != "rows")
                if name in new_names and not (is_zero and name == UNGROUPED):
                    export.add(day, new_names[name], figures)
        return export

    def covers(self, day: date) -> bool:
        return self.first <= day <= self.last

    def is_ungrouped(self, day: date) -> bool:
        return UNGROUPED in self.days[day] or self.names == {UNGROUPED}


class _Layout(NamedTuple):
    provider: str
    kind: str
    day_column: str
    required: tuple[str, ...]
    read: Callable[[Sheet, Cells], Line | None]  # None for a quiet day's row.


def read_export(path: str, counting: Callable[[Iterable[Cells]], Iterable[Cells]]) -> Export:
    """The rows pass through `counting`. Only their sums are kept."""
    sheet = Sheet(path, telling={layout.day_column for layout in _LAYOUTS})
    layout = _layout_of(sheet)
    export = Export(path, layout.provider, layout.kind)
    for cells in counting(sheet):
        # A spreadsheet can round OpenAI's seconds since the epoch, as in 1.79E+09.
        has_lost_digits = "start_time_iso" in cells and not cells.get("start_time", "").isdigit()
        day = sheet.day(cells, "start_time_iso" if has_lost_digits else layout.day_column)
        export.first, export.last = min(export.first, day), max(export.last, day)
        if line := layout.read(sheet, cells):
            name, figures = line
            export.add(day, name, figures | {"rows": 1})
            export.is_rounded &= figures.get("cost", 0) % CENT == 0
    if export.first > export.last:
        raise ValueError(f"{path} has no rows. Check the days that you exported.")
    return export


def is_fee(name: str) -> bool:
    return name.startswith("(")


def _layout_of(sheet: Sheet) -> _Layout:
    columns = set(sheet.columns)
    candidates = [layout for layout in _LAYOUTS if layout.day_column in columns]
    if not candidates:
        raise ValueError(
            f"{sheet.path} is not OpenAI's or Anthropic's usage or cost export: it has no column "
            "start_time or usage_date_utc. If a spreadsheet saved it, choose the format CSV UTF-8."
        )
    for layout in candidates:
        if columns.issuperset(layout.required):
            return layout
    if all("time" in column for column in columns if column):
        return candidates[0]  # OpenAI's export of days with no usage has only their times.
    missing = " or ".join(
        f"{', '.join(sorted(set(layout.required) - columns))} (for {layout.kind})"
        for layout in candidates
    )
    raise ValueError(f"{sheet.path} looks like {candidates[0].provider}'s, but lacks {missing}.")


def _openai_usage(sheet: Sheet, cells: Cells) -> Line | None:
    # The export for embeddings has no column for output.
    columns = {figure: name for figure, name in _OPENAI_COUNTS.items() if name in sheet.columns}
    model = cells.get("model", UNGROUPED)
    if not model and not any(map(cells.get, columns.values())):
        return None
    return model, {figure: sheet.count(cells, name) for figure, name in columns.items()}


def _openai_cost(sheet: Sheet, cells: Cells) -> Line | None:
    item = cells.get("line_item", UNGROUPED).lower()
    if not item and not cells.get("amount_value"):
        return None
    figures = {"cost": sheet.amount(cells, "amount_value")}
    parts = _LINE_ITEM.fullmatch(item)
    if not parts or "tool calls" in item:
        return f"({item})" if item else UNGROUPED, figures
    if cells.get("quantity") and cells.get("quantity_unit", "").lower() == "tokens":
        tokens, kind = sheet.count(cells, "quantity"), parts["kind"] or "input"
        figures["input_tokens"] = 0 if "output" in kind else tokens
        figures["output_tokens"] = tokens if "output" in kind else 0
        figures["cache_read_tokens"] = tokens if "cached" in kind else 0
    return parts["model"], figures


def _anthropic_usage(sheet: Sheet, cells: Cells) -> Line:
    inputs = [sheet.count(cells, column) for column in _ANTHROPIC_INPUTS]
    return cells.get("model_version", UNGROUPED), {
        "input_tokens": sum(inputs),
        "output_tokens": sheet.count(cells, "usage_output_tokens"),
        "cache_read_tokens": inputs[-1],
    }


def _anthropic_cost(sheet: Sheet, cells: Cells) -> Line:
    name = cells.get("model", UNGROUPED)
    if name == "--":
        name = f"({cells.get('cost_type') or 'web_search'})"
    return name, {"cost": sheet.amount(cells, "cost_usd")}


_LAYOUTS = (
    _Layout("OpenAI", "cost", "start_time", ("amount_value",), _openai_cost),
    _Layout("OpenAI", "usage", "start_time", ("input_tokens",), _openai_usage),
    _Layout("Anthropic", "cost", "usage_date_utc", ("cost_usd",), _anthropic_cost),
    _Layout(
        "Anthropic",
        "usage",
        "usage_date_utc",
        (*_ANTHROPIC_INPUTS, "usage_output_tokens"),
        _anthropic_usage,
    ),
)
