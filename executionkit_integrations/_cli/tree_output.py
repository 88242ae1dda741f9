"""A tree of budgets as a table, and as rows to export."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from .._report.arguments import Days
from .._report.export import figures_of
from .._report.rows import rest_name
from .._report.table import Column, Figures, Table, Words, amounts, in_use, rounded, shares
from .._values.money import to_decimal
from .._values.names import names_of, parent_of, path_of
from .._values.usage import Tally
from ..stores._types import Balance
from .nodes import NO_LABEL, Node

MOST_CHILDREN = 20
FIELDS = ("budget", "per", "max_cost", "reserved", *Tally._fields)

_BLANK = Node("", NO_LABEL, Balance(), is_rest=True)


class _Line(NamedTuple):
    name: str
    node: Node  # _BLANK on a line that only says how many children were left out.


def dicts_of(nodes: Sequence[Node]) -> Iterator[dict[str, Any]]:
    for node in nodes:
        yield {
            "budget": path_of(node.key),
            "per": node.label.per,
            "max_cost": None if node.cap is None else to_decimal(node.cap),
            "reserved": to_decimal(node.balance.reserved),
            **figures_of(node.balance.tally),
        }


def table_of_tree(nodes: Sequence[Node], days: Days | None, most_children: int | None) -> Table:
    lines = list(_lines(nodes, most_children))
    notes = []
    if any(line.node is _BLANK for line in lines):
        notes.append("Add --all to list every budget.")
    if any(node.balance.tally.unpriced_tokens for node in nodes):
        notes.append("Some tokens had no rate, so they cost nothing here. See --by model.")
    shown = [line.node for line in lines]
    # A cap is for one period, so it says nothing about other days.
    middle = _shares_of_total(shown, nodes) if days else [*_caps(shown), *_projections(shown)]
    return Table(days.in_words() if days else "", _columns(lines, middle), False, notes)


def table_of_budget(node: Node, caption: str) -> Table:
    return Table(caption, _columns([_Line(path_of(node.key), node)], _caps([node])), False, ())


def _columns(lines: Sequence[_Line], middle: Sequence[Column]) -> list[Column]:
    nodes = [line.node for line in lines]
    calls = ["" if node is _BLANK else f"{node.balance.tally.calls:,}" for node in nodes]
    reserved = amounts("reserved", [node.balance.reserved or None for node in nodes])
    estimated = amounts("estimated", [node.balance.tally.estimated or None for node in nodes])
    return [
        Words("budget", [line.name for line in lines]),
        amounts("spent", [None if node is _BLANK else node.balance.spent for node in nodes]),
        *middle,
        Figures("calls", calls),
        *in_use([reserved, estimated]),
    ]


def _caps(nodes: Sequence[Node]) -> list[Column]:
    overrides = amounts("override", [node.balance.override for node in nodes])
    credits = amounts("credits", [node.balance.credits or None for node in nodes])
    return [
        amounts("cap", [node.cap for node in nodes]),
        *in_use([overrides, credits]),
        Words("period", ["" if node.is_rest else node.period for node in nodes]),
        *shares("used", [(node.balance.spent, node.cap) for node in nodes]),
    ]


def _projections(nodes: Sequence[Node]) -> list[Column]:
    projected = [node.projected for node in nodes]
    return in_use([Figures("projected", [rounded(each) if each else "" for each in projected])])


def _shares_of_total(shown: Sequence[Node], nodes: Sequence[Node]) -> Sequence[Column]:
    above = parent_of(nodes[0].key)
    total = sum(node.balance.spent for node in nodes if parent_of(node.key) == above) or None
    return shares(
        "share", [(node.balance.spent, None if node is _BLANK else total) for node in shown]
    )


def _lines(nodes: Sequence[Node], most_children: int | None) -> Iterator[_Line]:
    """Each budget's name is indented under its parent's."""
    children = defaultdict(list)
    for node in nodes:
        children[parent_of(node.key)].append(node)

    def below(key: str, indent: str) -> Iterator[_Line]:
        found = children.get(key, [])
        for node in found[:most_children]:
            name = names_of(node.key)[-1]
            # A name that starts with a space is quoted, or it would look one level deeper.
            yield _Line(indent + (f'"{name}"' if name.startswith(" ") else name), node)
            yield from below(node.key, indent + "  ")
        if most_children and len(found) > most_children:
            yield _Line(indent + rest_name(len(found) - most_children), _BLANK)

    return below(parent_of(nodes[0].key), "")
