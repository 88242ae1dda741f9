"""Our figures beside a provider's, by UTC day and model, and why they may differ."""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import date
from fractions import Fraction
from itertools import combinations
from typing import NamedTuple

from .exports import CENT, UNGROUPED, Export, is_fee
from .matching import common_names, is_chosen, may_be_billed_by
from .our_spend import OurSpend

TOKENS = ("input_tokens", "output_tokens", "cache_read_tokens")

_ALL_MODELS = "(all models)"
_UNSEEN = "traffic that we did not see"


@dataclass(slots=True)
class Compared:
    """One day of one model, or of several that the export does not tell apart."""

    day: date
    name: str
    our_models: list[str]
    ours: Counter[str]
    theirs: dict[str, int]  # Only the figures that the exports state.
    cause: str = ""  # Empty if they agree.

    @property
    def is_ungrouped(self) -> bool:
        return self.name == _ALL_MODELS


class Comparison(NamedTuple):
    rows: list[Compared]
    chosen: set[str]  # Our models that the patterns fit.


def compare(
    exports: Sequence[Export],
    spend: OurSpend,
    patterns: Sequence[str],
    tolerance: Fraction,
) -> Comparison:
    our_names = {name for models in spend.days.values() for name in models}
    their_names = {name for each in exports for lines in each.days.values() for name in lines}
    common = common_names(our_names, their_names)
    ours_chosen = {name for name in our_names if is_chosen(name, patterns)}
    chosen = {common[name] for name in common if is_chosen(name, patterns)} | {UNGROUPED}
    # A pattern that fits only the export's name of a model still chooses ours.
    unmatched = chosen - {common[name] for name in ours_chosen}
    ours_chosen |= {name for name in our_names if common[name] in unmatched}

    rows = []
    for provider in sorted({each.provider for each in exports}):
        statements = [_Statement(e, common, chosen) for e in exports if e.provider == provider]
        days = {day for each in statements for day in each.days} | spend.days.keys()
        for day in sorted(days - spend.unknown_days):
            ours = {name: sums for name, sums in spend.days[day].items() if name in ours_chosen}
            covering = [each for each in statements if each.covers(day)]
            searchers = {common[name] for name, sums in ours.items() if sums["searches"]}
            candidates = {common[name] for name in ours}
            for group in _groups(covering, day, candidates, searchers):
                members = {name: sums for name, sums in ours.items() if common[name] in group}
                rows.append(_compared(day, group, members, covering, tolerance))
    return Comparison(sorted(rows, key=lambda row: (row.day, row.name)), ours_chosen)


class _Statement:
    """An export's chosen lines, under the names that it has in common with us."""

    def __init__(self, export: Export, common: Mapping[str, str], chosen: Collection[str]) -> None:
        self.export = export
        self.days: defaultdict[date, dict[str, Counter[str]]] = defaultdict(dict)
        for day, lines in export.days.items():
            for name, figures in lines.items():
                # OpenAI writes rows of zeros, also ungrouped ones in a grouped export.
                is_zero = not any(value for key, value in figures.items() if key != "rows")
                if common[name] in chosen and not (is_zero and name == UNGROUPED):
                    self.days[day].setdefault(common[name], Counter()).update(figures)
        self.models = {name for lines in self.days.values() for name in lines}

    def covers(self, day: date) -> bool:
        return self.export.first <= day <= self.export.last

    def is_ungrouped(self, day: date) -> bool:
        return UNGROUPED in self.days[day] or self.models == {UNGROUPED}

    def lines(self, day: date, group: Collection[str]) -> dict[str, Counter[str]]:
        return {name: figures for name, figures in self.days[day].items() if name in group}


def _groups(
    statements: Sequence[_Statement], day: date, ours: set[str], searchers: set[str]
) -> Iterator[set[str]]:
    """The sets of names that can be compared on this day. Most are one model."""
    names = {name for each in statements for name in each.days[day]}
    names |= {name for each in statements for name in each.models & ours}
    pooled: set[str] = set()
    if any(each.is_ungrouped(day) for each in statements):
        provider = statements[0].export.provider
        pooled = names | {name for name in ours if may_be_billed_by(provider, name)}
        pooled |= {UNGROUPED} if pooled else set()
    elif fees := {name for name in names if is_fee(name) and re.search("web.search", name)}:
        # We count a search's fee in its call, and the export counts it apart.
        pooled = fees | (names & searchers)
    yield from filter(None, [pooled, *({name} for name in names - pooled)])


def _compared(
    day: date,
    group: set[str],
    our_models: Mapping[str, Counter[str]],
    statements: Sequence[_Statement],
    tolerance: Fraction,
) -> Compared:
    usage, cost = (
        _stated(day, group, [each for each in statements if each.export.kind == kind])
        for kind in ("usage", "cost")
    )
    ours, theirs = _sum_of(our_models.values()), cost | usage
    # Each row may be half a cent out, and one for input or output may have been rounded away.
    is_rounded = any(each.export.is_rounded and each.export.kind == "cost" for each in statements)
    rounding = max(cost.get("rows", 0), 2) * CENT // 2 if is_rounded else 0
    theirs.pop("rows", None)
    differing = {
        figure
        for figure, value in theirs.items()
        if abs(value - ours[figure]) > tolerance * abs(value) + rounding * (figure == "cost")
    }
    models = sorted(group, key=lambda name: (is_fee(name), name))
    name = _ALL_MODELS if UNGROUPED in group else " + ".join(models)
    row = Compared(day, name, list(our_models), ours, theirs)
    # A cost export's quantities only help to explain a difference in its amounts.
    if differing & {"cost", *usage}:
        is_only_fees = all(map(is_fee, group))
        row.cause = "a fee that we do not count" if is_only_fees else _cause(row, differing)
    return row


def _stated(day: date, group: set[str], statements: Sequence[_Statement]) -> dict[str, int]:
    """The figures that exports of one kind give for the whole group."""
    giving = [each for each in statements if each.lines(day, group)]
    if len(giving) > 1:
        _refuse_overlap(day, group, giving)
    covered = {name for each in statements for name in each.models}
    wanted = {name for name in group if name != UNGROUPED and not is_fee(name)} or group
    if not (wanted <= covered or any(each.is_ungrouped(day) for each in statements)):
        return {}
    lines = [line for each in giving for line in each.lines(day, group).items()]
    if not lines:
        is_cost = statements[0].export.kind == "cost"
        return dict.fromkeys(["cost"] if is_cost else TOKENS, 0)
    of_models = [set(figures) for name, figures in lines if not is_fee(name)] or [{"cost", "rows"}]
    sums = _sum_of(figures for _, figures in lines)
    return {figure: sums[figure] for figure in set.intersection(*of_models)}


def _refuse_overlap(day: date, group: set[str], statements: Sequence[_Statement]) -> None:
    for one, other in combinations(statements, 2):
        names, other_names = one.lines(day, group).keys(), other.lines(day, group).keys()
        if names & other_names or UNGROUPED in names | other_names:
            raise ValueError(
                f"{one.export.path} and {other.export.path} both cover a model on {day}, so it "
                "could count twice. Leave one out. If they are of different projects, join them "
                "into one file."
            )


def _cause(row: Compared, differing: set[str]) -> str:
    ours, theirs = row.ours, row.theirs
    has_tokens = "input_tokens" in theirs
    if not ours["calls"]:
        return _UNSEEN
    if has_tokens and "cost" in differing and differing.isdisjoint(TOKENS):
        return "a missing rate" if ours["unpriced_tokens"] else "a wrong rate"
    if "calls" in theirs:
        has_more = theirs["calls"] > ours["calls"]
    else:
        has_more = not ours["estimated"] and any(theirs.get(n, 0) > ours[n] for n in TOKENS)
    if has_more:
        is_ours_dearer = "cost" in differing and ours["cost"] > theirs["cost"]
        return f"{_UNSEEN}, and a wrong rate" if is_ours_dearer else _UNSEEN
    if not has_tokens and theirs["cost"]:
        return "a wrong rate, or other traffic: the usage export tells"
    if ours["estimated"]:
        return "our estimates"
    if theirs.get("calls") == ours["calls"]:
        return "other counts for the same calls"
    return "calls that the export lacks"


def _sum_of(parts: Iterable[Counter[str]]) -> Counter[str]:
    total: Counter[str] = Counter()
    for part in parts:
        total.update(part)
    return total
