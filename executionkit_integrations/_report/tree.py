"""The budgets that a store holds, read without the code that set them up."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from datetime import UTC, datetime
from typing import Any, NamedTuple

from .._values.money import to_decimal
from .._values.names import is_within, names_of
from .._values.periods import KINDS, Calendar, calendar_for
from .._values.usage import Tally
from ..stores._base import Label, Store
from .export import figures_of
from .rows import Days, Period, in_words, parent_of, path_of, root_of
from .table import Column, Figures, Table, Words, amounts, in_use, shares

MOST_CHILDREN = 20
FIELDS = ("budget", "per", "max_cost", "reserved", *Tally._fields)

_NO_LABEL = Label(None, None, "UTC")
_READ_AT_ONCE = 500


class Node(NamedTuple):
    """One budget's figures, its descendants included."""

    key: str
    label: Label
    tally: Tally
    reserved: int


class BudgetTree:
    """All of a store's budgets, or one of them and its descendants."""

    def __init__(self, store: Store, top: str | None) -> None:
        self._store = store
        self._labels: dict[str, Label] = {}
        self._calendars: dict[str, Calendar] = {}
        self._above = parent_of(top) if top else ""
        self.warnings: list[str] = []
        for key, label in store.budgets():
            self._labels[key] = label or _NO_LABEL
            # A budget can be given a cap before anything is stored for its ancestors.
            while (key := parent_of(key)) and key not in self._labels:
                self._labels[key] = _NO_LABEL
        if top:
            if top not in self._labels:
                raise ValueError(
                    f"The store has no budget {path_of(top)}. Give its names from the top down, "
                    "as in --budget acme alice."
                )
            self._labels = {k: label for k, label in self._labels.items() if is_within(k, top)}

    def tops(self) -> list[Period]:
        return [self._period(key) for key in self._labels if parent_of(key) == self._above]

    def read(self, days: Days | None) -> list[Node]:
        """Over these days, or else each over its current period. Parents come first."""
        children = defaultdict(list)
        for node in self._read_days(days) if days else self._read_periods():
            children[parent_of(node.key)].append(node)

        def below(key: str) -> Iterator[Node]:
            for node in sorted(children.get(key, ()), key=lambda n: (-n.tally.cost, n.key)):
                yield node
                yield from below(node.key)

        return list(below(self._above))

    def _read_periods(self) -> Iterator[Node]:
        accounts = defaultdict(list)
        for key, slot, per in map(self._period, self._labels):
            accounts[root_of(key)].append((key, slot.periods[KINDS.index(per)]))
        for root, in_tree in accounts.items():
            for start in range(0, len(in_tree), _READ_AT_ONCE):
                page = in_tree[start : start + _READ_AT_ONCE]
                for (key, _), figures in zip(page, self._store.read(root, page), strict=True):
                    yield Node(key, self._labels[key], *figures)

    def _read_days(self, days: Days) -> Iterator[Node]:
        sums: defaultdict[str, Tally] = defaultdict(Tally)
        for top, _, _ in self.tops():
            for row in self._store.rows(root_of(top), top, *days, descendants=True):
                sums[row.budget] = sums[row.budget].plus(row.tally)
        return (Node(key, label, sums[key], 0) for key, label in self._labels.items())

    def _period(self, key: str) -> Period:
        _, per, zone = self._labels[key]
        if per is None:
            zone = "UTC"  # All time is the same everywhere.
        if zone not in self._calendars:
            self._calendars[zone] = self._calendar(zone)
        return key, self._calendars[zone].now(), per

    def _calendar(self, zone: str) -> Calendar:
        try:
            if zone.startswith(("UTC+", "UTC-")):  # The name of a fixed offset.
                return calendar_for(datetime.strptime(zone, "UTC%z").tzinfo)
            return calendar_for(zone)
        except ValueError:
            self.warnings.append(f"The time zone {zone!r} is not known here, so UTC was used.")
            return calendar_for(UTC)


def dicts_of(nodes: Sequence[Node]) -> Iterator[dict[str, Any]]:
    for key, (cap, per, _), tally, reserved in nodes:
        yield {
            "budget": path_of(key),
            "per": per,
            "max_cost": None if cap is None else to_decimal(cap),
            "reserved": to_decimal(reserved),
            **figures_of(tally),
        }


def table_of_tree(nodes: Sequence[Node], days: Days | None, most_children: int | None) -> Table:
    names, shown = zip(*_lines(nodes, most_children), strict=True)
    tallies = [node.tally if node else None for node in shown]
    columns: list[Column] = [
        Words("budget", list(names)),
        amounts("spent", [tally.cost if tally else None for tally in tallies]),
    ]
    if days:
        # A cap is for one period, so it says nothing about other days.
        depth = nodes[0].key.count("/")
        total = sum(node.tally.cost for node in nodes if node.key.count("/") == depth)
        columns += shares("share", [(t.cost, total or None) if t else (0, None) for t in tallies])
    else:
        used = [(node.tally.cost, node.label.max_cost) if node else (0, None) for node in shown]
        columns.append(amounts("cap", [cap for _, cap in used]))
        columns.append(Words("period", [_period_of(node) if node else "" for node in shown]))
        columns += shares("used", used)
    columns.append(Figures("calls", [f"{t.calls:,}" if t else "" for t in tallies]))
    reserved = [node.reserved if node and node.reserved else None for node in shown]
    estimated = [tally.estimated if tally and tally.estimated else None for tally in tallies]
    columns += in_use([amounts("reserved", reserved), amounts("estimated", estimated)])
    notes = ["Add --all to list every budget."] if None in shown else []
    if any(node.tally.unpriced_tokens for node in nodes):
        notes.append("Some tokens had no rate, so they cost nothing here. See --by model.")
    return Table(in_words(days) if days else "", columns, False, notes)


def _period_of(node: Node) -> str:
    per = node.label.per
    return "all time" if per is None else "today" if per == "day" else f"this {per}"


def _lines(nodes: Sequence[Node], most_children: int | None) -> Iterator[tuple[str, Node | None]]:
    """Each line's indented name and its budget. One line stands for the children left out."""
    children = defaultdict(list)
    for node in nodes:
        children[parent_of(node.key)].append(node)

    def below(key: str, indent: str) -> Iterator[tuple[str, Node | None]]:
        found = children.get(key, [])
        for node in found[:most_children]:
            [name] = names_of(node.key.rpartition("/")[2])
            # A leading space would pass for a deeper level.
            yield indent + (f'"{name}"' if name.startswith(" ") else name), node
            yield from below(node.key, indent + "  ")
        if most_children and len(found) > most_children:
            yield f"{indent}({len(found) - most_children:,} more)", None

    return below(parent_of(nodes[0].key), "")
