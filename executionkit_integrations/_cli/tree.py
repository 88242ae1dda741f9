"""Reads the tree of budgets that a store holds."""

import csv
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import islice

from .._books.books import Books
from .._report.arguments import CurrentPeriod, Days
from .._report.rows import rest_name
from .._values.names import MAX_DEPTH, budget_key, names_of, parent_of, path_of, root_of
from .._values.usage import Tally, sum_of
from ..stores._types import Balance, Label
from .nodes import NO_LABEL, Node, calendar_named, current_period

_READ_AT_ONCE = 500


class BudgetTree:
    """All of a store's budgets, or one of them and its descendants.

    Args:
        top: That one's key, or None for all.
        depth: How many levels below the top budgets to take. None is all of them.
    """

    def __init__(self, books: Books, top: str | None, depth: int | None) -> None:
        self._books = books
        self._depth = depth
        self._above = parent_of(top) if top else ""
        self._labels: dict[str, Label] = {}
        top_level = top.count("/") if top else 0
        for key, label in _listed(books, top, depth):
            # A budget can be given a cap before anything is stored for its ancestors.
            for each in self._up_to_the_top(key):
                if depth is None or each.count("/") - top_level <= depth:
                    self._labels.setdefault(each, NO_LABEL)
            if label and key in self._labels:
                self._labels[key] = label
        if top and not self._labels:
            raise no_such_budget(top)

    @property
    def unknown_zones(self) -> list[str]:
        """The time zones in which some budget's period renews, but which are not known here."""
        zones = {label.timezone for label in self._labels.values() if label.per}
        return sorted(zone for zone in zones if not calendar_named(zone))

    def tops(self) -> list[CurrentPeriod]:
        return [
            current_period(key, label)
            for key, label in self._labels.items()
            if parent_of(key) == self._above
        ]

    def read(self, days: Days | None, most_children: int | None) -> list[Node]:
        """Over these days, or else each over its current period. Parents come first."""
        if days is None:
            return self._arranged(self._read_periods(list(self._labels)), most_children)
        nodes = self._arranged(self._read_days(days), most_children)
        current = self._read_periods([node.key for node in nodes if not node.is_rest])
        balances = {node.key: node.balance for node in current}
        return [node if node.is_rest else _with_cap(node, balances[node.key]) for node in nodes]

    def _up_to_the_top(self, key: str) -> Iterator[str]:
        while key != self._above:
            yield key
            key = parent_of(key)

    def _arranged(self, nodes: Iterator[Node], most_children: int | None) -> list[Node]:
        children = defaultdict(list)
        for node in nodes:
            children[parent_of(node.key)].append(node)

        def below(key: str) -> Iterator[Node]:
            found = sorted(children.get(key, ()), key=lambda node: (-node.balance.spent, node.key))
            for node in found[:most_children]:
                yield node
                yield from below(node.key)
            if most_children and len(found) > most_children:
                yield _rest(key, found[most_children:])

        return list(below(self._above))

    def _read_periods(self, keys: Sequence[str]) -> Iterator[Node]:
        trees = defaultdict(list)
        for key in keys:
            trees[root_of(key)].append(key)
        for root, in_tree in trees.items():
            for start in range(0, len(in_tree), _READ_AT_ONCE):
                page = in_tree[start : start + _READ_AT_ONCE]
                accounts = [current_period(key, self._labels[key]).account for key in page]
                for key, balance in zip(page, self._books.read(root, accounts), strict=True):
                    yield Node(key, self._labels[key], balance)

    def _read_days(self, days: Days) -> Iterator[Node]:
        parts: defaultdict[str, list[Tally]] = defaultdict(list)
        for top in self.tops():
            root = root_of(top.budget)
            rows = self._books.sums(root, top.budget, *days, hour=None, by=(), depth=self._depth)
            for row in rows:
                parts[row.budget].append(row.tally)
        for key, label in self._labels.items():
            yield Node(key, label, Balance(sum_of(parts.pop(key, ()))))


def top_keys(books: Books, budget: str | None) -> list[str]:
    """The budget that was asked for, or else every top budget."""
    return [period.budget for period in BudgetTree(books, budget, depth=0).tops()]


def key_meant_by(books: Books, key: str) -> str:
    """One name that no top budget has may be a path, as reports print it."""
    name, *below = names_of(key)
    if below or "/" not in name or not name.isprintable() or books.exists(key):
        return key
    [names] = csv.reader([name], delimiter="/")
    is_path = all(names) and len(names) <= MAX_DEPTH and books.exists(budget_key(None, names[0]))
    return "/".join(budget_key(None, each) for each in names) if is_path else key


def no_such_budget(key: str) -> ValueError:
    return ValueError(
        f"The store has no budget {path_of(key)}. Give its names from the top down, "
        "as in --budget acme alice."
    )


def _listed(books: Books, top: str | None, depth: int | None) -> Iterator[tuple[str, Label | None]]:
    for key in [top] if top else books.store.roots():
        # A budget is listed before its descendants, so at depth 0 the first entry is enough.
        yield from islice(books.budgets(key), 1 if depth == 0 else None)


def _with_cap(node: Node, current: Balance) -> Node:
    """A node that covers chosen days still exports the cap that is in force now."""
    return replace(node, balance=current._replace(tally=node.balance.tally, reserved=0))


def _rest(parent: str, left_out: Sequence[Node]) -> Node:
    balance = Balance(
        tally=sum_of(node.balance.tally for node in left_out),
        reserved=sum(node.balance.reserved for node in left_out),
    )
    key = budget_key(parent or None, rest_name(len(left_out)))
    return Node(key, NO_LABEL, balance, is_rest=True)
