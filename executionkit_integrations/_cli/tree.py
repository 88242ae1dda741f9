"""The tree of budgets, as a table and for export."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

from .._books.books import Books
from .._report.arguments import Days, Query
from .._report.breakdown import rest_name
from .._report.export import figures_of
from .._report.table import Cells, Table, amount, rounded, share
from .._values.names import budget_key, names_of, parent_of, path_of
from .._values.usage import Tally, sum_of
from ..stores._types import Balance
from .budgets import NO_LABEL, Budget

_MOST_CHILDREN = 20


class Tree:
    """Over chosen days, a budget has their spend, and the cap that is in force now."""

    def __init__(
        self, books: Books, budgets: Sequence[Budget], query: Query, days: Days | None
    ) -> None:
        self._days, self._top = days, query.top
        self._above = min((parent_of(each.key) for each in budgets), default="")
        spent: defaultdict[str, Tally] = defaultdict(Tally)
        for budget in budgets:
            if days and parent_of(budget.key) == self._above:
                for row in budget.spend(books, days).sums(depth=query.depth):
                    spent[row.budget] = spent[row.budget].plus(row.tally)
        self._children: defaultdict[str, list[Budget]] = defaultdict(list)
        for budget in budgets:
            if days:
                balance = budget.balance._replace(tally=spent[budget.key], reserved=0)
                budget = budget._replace(balance=balance)
            self._children[parent_of(budget.key)].append(budget)

    def fields(self) -> Sequence[str]:
        return ("budget", "per", "max_cost", "reserved", *Tally._fields)

    def dicts(self) -> Iterator[dict[str, Any]]:
        for budget in self._below(self._above, self._top):
            yield {
                "budget": path_of(budget.key),
                "per": budget.label.per,
                "max_cost": amount(budget.cap),
                "reserved": amount(budget.balance.reserved),
                **figures_of(budget.balance.tally),
            }

    def table(self, most_rows: int | None) -> Table:
        """With no `most_rows`, every child is listed."""
        most_children = self._top or (most_rows and _MOST_CHILDREN)
        budgets = list(self._below(self._above, most_children))
        total = sum(top.balance.spent for top in self._children[self._above])
        rows = []
        for budget in budgets:
            if self._days:  # A cap is for one period, so it says nothing about other days.
                middle = share("share", budget.balance.spent, total or None)
            else:
                projected = budget.projected
                middle = cap_cells(budget) | {
                    "projected": rounded(projected) if projected else None
                }
            rows.append(budget_cells(_indented_name(budget.key, budgets[0].key), budget, middle))
        notes = []
        if not self._top and any(budget.is_rest for budget in budgets):
            notes.append("Add --all to list every budget.")
        if any(budget.balance.tally.unpriced_tokens for budget in budgets):
            notes.append("Some tokens had no rate, so they cost nothing here. See --by model.")
        return Table(rows, self._days.in_words() if self._days else "", notes)

    def _below(self, key: str, most_children: int | None) -> Iterator[Budget]:
        """The dearest children, each followed by its own, and then one for the rest."""
        children = self._children.get(key, [])
        children.sort(key=lambda child: (-child.balance.spent, child.key))
        for child in children[:most_children]:
            yield child
            yield from self._below(child.key, most_children)
        if most_children and (rest := [child.balance for child in children[most_children:]]):
            balance = Balance(sum_of(each.tally for each in rest), sum(e.reserved for e in rest))
            yield Budget(budget_key(key or None, rest_name(len(rest))), NO_LABEL, balance, True)


def budget_cells(name: str, budget: Budget, middle: Cells) -> Cells:
    tally = budget.balance.tally
    return {
        "budget": name,
        "spent": amount(tally.cost),
        **middle,
        "calls": tally.calls,
        "reserved": amount(budget.balance.reserved or None),
        "estimated": amount(tally.estimated or None),
    }


def cap_cells(budget: Budget) -> Cells:
    return {
        "cap": amount(budget.cap),
        "override": amount(budget.balance.override),
        "credits": amount(budget.balance.credits or None),
        "period": None if budget.is_rest else budget.period,
        **share("used", budget.balance.spent, budget.cap),
    }


def _indented_name(key: str, top: str) -> str:
    name = names_of(key)[-1]
    indent = "  " * (key.count("/") - top.count("/"))
    # A name that starts with a space is quoted, or it would look one level deeper.
    return indent + (f'"{name}"' if name.startswith(" ") else name)
