"""The commands that change a budget: `cap`, `credit` and `forget`."""

from argparse import Namespace

from .._books.books import Books
from .._report.table import Table
from .._values.names import path_of, root_of
from .budgets import Budget, calendar_named, read_budget, read_budgets
from .terminal import Progress, complain, confirm, show
from .tree import budget_cells, cap_cells


def cap(books: Books, options: Namespace) -> None:
    """Override a budget's cap.

    It replaces the budget's max_cost in every process, from its next call.
    """
    key = options.budget
    _show("Before", _to_change(books, options))
    books.override_cap(root_of(key), key, options.amount)
    _show("After", read_budget(books, key))


def credit(books: Books, options: Namespace) -> None:
    """Give a budget more money.

    It raises one budget's cap until its period ends, or for good if it has no period.
    """
    key, before = options.budget, _to_change(books, options)
    calendar = calendar_named(before.label.timezone)
    if not calendar:
        raise ValueError(
            f"The budget's time zone {before.label.timezone!r} is not known here, so a credit "
            "could land in the wrong period. Install tzdata, or call tracker.credit() from your "
            "own code."
        )
    if not books.exists(root_of(key)):
        complain(
            "note: No time zone is stored for this budget yet, so the credit counts in the current "
            "periods of UTC. That matters only if your code gives it both per= and timezone=."
        )
    _show("Before", before)
    has_counted = books.credit(root_of(key), key, calendar.now(), options.amount, options.id)
    after = read_budget(books, key)
    _show("After", after)
    if not has_counted:
        complain("warning: This budget has had a credit with that id, so nothing was added.")
    if after.cap is None:
        complain(
            "note: The credit is stored, and adds to the max_cost that your code gives this "
            "budget. No cap is stored for it yet, so the table shows none."
        )


def forget(books: Books, options: Namespace) -> None:
    """Remove a budget and its descendants.

    They are removed for good. Its ancestors keep their totals.
    """
    [before] = read_budgets(books, options.budget)
    key = before.key
    _show("Before", before)
    if not (options.yes or confirm(f"Forget {path_of(key)} and every budget in it, for good?")):
        raise ValueError("Nothing was forgotten. Answer yes, or add --yes.")
    with Progress("Forgetting"):
        books.forget(root_of(key), key)
    _show("After", read_budget(books, key))


def _to_change(books: Books, options: Namespace) -> Budget:
    """A child may be new, as a user can pay or be blocked before their first call."""
    key = options.budget
    if options.access != "create" and not books.exists(key):
        if not books.exists(root_of(key)):
            raise ValueError(
                f"The store has no budget {path_of(root_of(key))}. Check the name. A top budget "
                "exists from its first call or charge, as making a CostTracker stores nothing. If "
                "this one has had neither yet, add --new."
            )
        complain(f"warning: The store had no budget {path_of(key)} until now. Check the name.")
    return read_budget(books, key)


def _show(caption: str, budget: Budget) -> None:
    show(Table([budget_cells(path_of(budget.key), budget, cap_cells(budget))], caption))
