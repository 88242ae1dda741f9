"""Our figures beside a provider's, by UTC day and model, and why they may differ."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from datetime import date
from fractions import Fraction
from typing import NamedTuple

from .exports import CENT, UNGROUPED, Export, is_fee
from .matching import common_names, is_chosen, may_be_billed_by
from .our_spend import OurSpend

TOKENS = ("input_tokens", "output_tokens", "cache_read_tokens")

ALL_MODELS = "(all models)"
_UNSEEN = "traffic that we did not see"


class Compared(NamedTuple):
    """One day of one model, or of several that the export does not tell apart."""

    day: date
    name: str
    our_models: list[str]
    ours: Counter[str]
    theirs: dict[str, int]  # Only the figures that the exports state.
    cause: str  # Empty if they agree.


def compare(
    exports: Sequence[Export], spend: OurSpend, patterns: Sequence[str], tolerance: Fraction
) -> tuple[list[Compared], set[str]]:
    """Returns the rows, and those of our models that the patterns choose."""
    our_names = {name for models in spend.days.values() for name in models}
    common = common_names(our_names, {name for each in exports for name in each.names})
    ours_chosen = {name for name in our_names if is_chosen(name, patterns)}
    chosen = {common[name] for name in common if is_chosen(name, patterns)} | {UNGROUPED}
    # A pattern that fits only the export's name of a model still chooses ours.
    unmatched = chosen - {common[name] for name in ours_chosen}
    ours_chosen |= {name for name in our_names if common[name] in unmatched}
    new_names = {name: common[name] for name in common if common[name] in chosen}
    exports = [each.renamed(new_names) for each in exports]

    rows = []
    for provider in sorted({each.provider for each in exports}):
        theirs = [each for each in exports if each.provider == provider]
        days = {day for each in theirs for day in each.days} | spend.days.keys()
        for day in sorted(days - spend.unknown_days):
            ours = {name: sums for name, sums in spend.days[day].items() if name in ours_chosen}
            covering = [each for each in theirs if each.covers(day)]
            searchers = {common[name] for name, sums in ours.items() if sums["searches"]}
            for group in _groups(covering, day, {common[name] for name in ours}, searchers):
                members = {name: sums for name, sums in ours.items() if common[name] in group}
                rows.append(_compared(day, group, members, covering, tolerance))
    return sorted(rows, key=lambda row: (row.day, row.name)), ours_chosen


def _groups(
    exports: Sequence[Export], day: date, ours: set[str], searchers: set[str]
) -> Iterator[set[str]]:
    """The sets of names that can be compared on this day. Most are one model."""
    names = {name for each in exports for name in each.days[day]}
    names |= {name for each in exports for name in each.names & ours}
    pooled: set[str] = set()
    if any(each.is_ungrouped(day) for each in exports):
        provider = exports[0].provider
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
    exports: Sequence[Export],
    tolerance: Fraction,
) -> Compared:
    usage, cost = (
        _stated(day, group, [each for each in exports if each.kind == kind])
        for kind in ("usage", "cost")
    )
    ours, theirs = add_up(our_models.values()), cost | usage
    # Each row may be half a cent out, and one for input or output may have been rounded away.
    is_rounded = any(each.is_rounded and each.kind == "cost" for each in exports)
    rounding = max(cost.get("rows", 0), 2) * CENT // 2 if is_rounded else 0
    theirs.pop("rows", None)
    differing = {
        figure
        for figure, value in theirs.items()
        if abs(value - ours[figure]) > tolerance * abs(value) + rounding * (figure == "cost")
    }
    models = sorted(group, key=lambda name: (is_fee(name), name))
    name = ALL_MODELS if UNGROUPED in group else " + ".join(models)
    # A cost export's quantities only help to explain a difference in its amounts.
    if not differing & {"cost", *usage}:
        cause = ""
    elif all(map(is_fee, group)):
        cause = "a fee that we do not count"
    else:
        cause = _cause(ours, theirs, differing)
    return Compared(day, name, list(our_models), ours, theirs, cause)


def _stated(day: date, group: set[str], exports: Sequence[Export]) -> dict[str, int]:
    """The figures that exports of one kind give for the whole group."""
    giving = [each for each in exports if group & each.days[day].keys()]
    lines = [line for each in giving for line in each.days[day].items() if line[0] in group]
    names = {name for name, _ in lines}
    if len(names) < len(lines) or (UNGROUPED in names and len(giving) > 1):
        raise ValueError(
            f"{' and '.join(each.path for each in giving)} cover the same model on {day}, so it "
            "could count twice. Leave one out. If they are of different projects, join them into "
            "one file."
        )
    covered = {name for each in exports for name in each.names}
    wanted = {name for name in group if name != UNGROUPED and not is_fee(name)} or group
    if not (wanted <= covered or any(each.is_ungrouped(day) for each in exports)):
        return {}
    if not lines:
        is_cost = exports[0].kind == "cost"
        return dict.fromkeys(["cost"] if is_cost else TOKENS, 0)
    of_models = [set(figures) for name, figures in lines if not is_fee(name)] or [{"cost", "rows"}]
    sums = add_up(figures for _, figures in lines)
    return {figure: sums[figure] for figure in set.intersection(*of_models)}


def _cause(ours: Counter[str], theirs: Mapping[str, int], differing: set[str]) -> str:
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


def add_up(parts: Iterable[Counter[str]]) -> Counter[str]:
    total: Counter[str] = Counter()
    for part in parts:
        total.update(part)
    return total
