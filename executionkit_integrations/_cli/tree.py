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
    """Each budget over the chosen days, or else over its own current period."""

    def __init__(
        self, books: Books, budgets: Sequence[Budget], query: Query, days: Days | None
    ) -> None:
        self._days, self._top = days, query.top
        self._above = min((parent_of(budget.key) for budget in budgets), default="")
        self._children: defaultdict[str, list[Budget]] = defaultdict(list)
        for budget in self._over_the_days(books, budgets, query.depth) if days else budgets:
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
        most_children = self._top or (_MOST_CHILDREN if most_rows else None)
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

    def _over_the_days(
        self, books: Books, budgets: Sequence[Budget], depth: int | None
    ) -> Iterator[Budget]:
        """Each keeps the cap that is in force now, as that is exported."""
        spent: defaultdict[str, Tally] = defaultdict(Tally)
        for top in (budget for budget in budgets if parent_of(budget.key) == self._above):
            for row in top.spend(books, self._days).sums(depth=depth):
                spent[row.budget] = spent[row.budget].plus(row.tally)
        for key, label, balance, _ in budgets:
            yield Budget(key, label, balance._replace(tally=spent[key], reserved=0))

    def _below(self, key: str, most_children: int | None) -> Iterator[Budget]:
        """The dearest children, each followed by its own, and then one for the rest."""
        children = self._children.get(key, [])
        children.sort(key=lambda child: (-child.balance.spent, child.key))
        for child in children[:most_children]:
            yield child
            yield from self._below(child.key, most_children)
        if most_children and len(children) > most_children:
            rest = [child.balance for child in children[most_children:]]
            total = Balance(
                sum_of(each.tally for each in rest), sum(each.reserved for each in rest)
            )
            name = rest_name(len(rest))
            yield Budget(budget_key(key or None, name), NO_LABEL, total, is_rest=True)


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
