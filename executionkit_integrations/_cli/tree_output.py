"""A tree of budgets as a table, and as rows to export."""

from collections.abc import Iterator, Sequence
from typing import Any

from .._report.arguments import Days
from .._report.export import figures_of
from .._report.table import Column, Figures, Table, Words, amounts, in_use, rounded, shares
from .._values.money import to_decimal
from .._values.names import names_of, parent_of, path_of
from .._values.usage import Tally
from .nodes import Node

FIELDS = ("budget", "per", "max_cost", "reserved", *Tally._fields)


def dicts_of(nodes: Sequence[Node]) -> Iterator[dict[str, Any]]:
    for node in nodes:
        yield {
            "budget": path_of(node.key),
            "per": node.label.per,
            "max_cost": None if node.cap is None else to_decimal(node.cap),
            "reserved": to_decimal(node.balance.reserved),
            **figures_of(node.balance.tally),
        }


def table_of_tree(nodes: Sequence[Node], days: Days | None, offers_all: bool) -> Table:
    """`offers_all` says that `--all` would list the children that were left out."""
    notes = []
    if offers_all and any(node.is_rest for node in nodes):
        notes.append("Add --all to list every budget.")
    if any(node.balance.tally.unpriced_tokens for node in nodes):
        notes.append("Some tokens had no rate, so they cost nothing here. See --by model.")
    names = [_indented_name(node.key, top=nodes[0].key) for node in nodes]
    # A cap is for one period, so it says nothing about other days.
    middle = _shares_of_total(nodes) if days else [*_caps(nodes), *_projections(nodes)]
    return Table(days.in_words() if days else "", _columns(names, nodes, middle), False, notes)


def table_of_budget(node: Node, caption: str) -> Table:
    return Table(caption, _columns([path_of(node.key)], [node], _caps([node])), False, ())


def _columns(names: list[str], nodes: Sequence[Node], middle: Sequence[Column]) -> list[Column]:
    reserved = amounts("reserved", [node.balance.reserved or None for node in nodes])
    estimated = amounts("estimated", [node.balance.tally.estimated or None for node in nodes])
    return [
        Words("budget", names),
        amounts("spent", [node.balance.spent for node in nodes]),
        *middle,
        Figures("calls", [f"{node.balance.tally.calls:,}" for node in nodes]),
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


def _shares_of_total(nodes: Sequence[Node]) -> Sequence[Column]:
    above = parent_of(nodes[0].key)
    total = sum(node.balance.spent for node in nodes if parent_of(node.key) == above) or None
    return shares("share", [(node.balance.spent, total) for node in nodes])


def _indented_name(key: str, top: str) -> str:
    name = names_of(key)[-1]
    indent = "  " * (key.count("/") - top.count("/"))
    # A name that starts with a space is quoted, or it would look one level deeper.
    return indent + (f'"{name}"' if name.startswith(" ") else name)
