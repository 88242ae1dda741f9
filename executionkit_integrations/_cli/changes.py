"""The commands that change a budget: `cap`, `credit` and `forget`."""

from argparse import Namespace

from .._books.books import Books
from .._values.names import path_of, root_of
from ..stores._types import Label
from .nodes import NO_LABEL, Node, calendar_named, current_period, label_of
from .terminal import Progress, complain, confirm, show
from .tree import no_such_budget
from .tree_output import table_of_budget


def cap(books: Books, options: Namespace) -> None:
    key = options.budget
    label = _label_for_a_change(books, key, options.new)
    _show(books, key, label, "Before")
    books.override_cap(root_of(key), key, options.amount)
    _show(books, key, label, "After")


def credit(books: Books, options: Namespace) -> None:
    key = options.budget
    label = _label_for_a_change(books, key, options.new)
    if not calendar_named(label.timezone):
        raise ValueError(
            f"The budget's time zone {label.timezone!r} is not known here, so a credit could land "
            "in the wrong period. Install tzdata, or call tracker.credit() from your own code."
        )
    if not books.exists(root_of(key)):
        complain(
            "note: No time zone is stored for this budget yet, so the credit counts in the current "
            "periods of UTC. That matters only if your code gives it both per= and timezone=."
        )
    _show(books, key, label, "Before")
    slot = current_period(key, label).slot
    has_counted = books.credit(root_of(key), key, slot, options.amount, options.id)
    after = _show(books, key, label, "After")
    if not has_counted:
        complain("warning: This budget has had a credit with that id, so nothing was added.")
    if after.cap is None:
        complain(
            "note: The credit is stored, and adds to the max_cost that your code gives this "
            "budget. No cap is stored for it yet, so the table shows none."
        )


def forget(books: Books, options: Namespace) -> None:
    key = options.budget
    if not books.exists(key):
        raise no_such_budget(key)
    _show(books, key, label_of(books, key), "Before")
    if not (options.yes or confirm(f"Forget {path_of(key)} and every budget in it, for good?")):
        raise ValueError("Nothing was forgotten. Answer yes, or add --yes.")
    with Progress("Forgetting"):
        books.forget(root_of(key), key)
    _show(books, key, NO_LABEL, "After")


def _label_for_a_change(books: Books, key: str, may_be_new: bool) -> Label:
    """A child may be new, as a user can pay or be blocked before their first call."""
    if may_be_new:
        return label_of(books, key)
    if not books.exists(root_of(key)):
        raise ValueError(
            f"The store has no budget {path_of(root_of(key))}. Check the name. A top budget "
            "exists from its first call or charge, as making a CostTracker stores nothing. If "
            "this one has had neither yet, add --new."
        )
    if not books.exists(key):
        complain(f"warning: The store had no budget {path_of(key)} until now. Check the name.")
    return label_of(books, key)


def _show(books: Books, key: str, label: Label, caption: str) -> Node:
    [balance] = books.read(root_of(key), [current_period(key, label).account])
    node = Node(key, label, balance)
    show(table_of_budget(node, caption))
    return node
