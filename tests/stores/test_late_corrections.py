"""An estimate that is corrected after its budget was reset or forgotten."""

import pytest

from executionkit_integrations._values.usage import Tally
from executionkit_integrations.stores._types import Label
from tests.stores.books import NOW, read, rows, settle

ESTIMATE = Tally(10, estimated=10, calls=1)
CORRECTION = Tally(-7, estimated=-10)
LABELS = {"a/b": Label(None, "day", "UTC")}


def spent_in_each_period(books, budget):
    return {read(books, budget, period).spent for period in NOW.periods}


@pytest.mark.parametrize("per", [None, "day"])
@pytest.mark.parametrize("spent_since", [0, 20])
def test_it_takes_nothing_from_a_budget_that_was_reset(books, per, spent_since):
    settle(books, "estimate", "a/b", ESTIMATE)
    books.reset("a", "a/b", NOW, per)
    settle(books, "later", "a/b", spent_since)
    settle(books, "correction", "a/b", CORRECTION)
    assert spent_in_each_period(books, "a/b") == {spent_since}
    assert [row.tally for row in rows(books, "a/b")] == [Tally(spent_since, calls=1)]
    assert spent_in_each_period(books, "a") == {3 + spent_since}


@pytest.mark.parametrize(("forgotten", "left"), [("a/b", ["a"]), ("a", [])])
def test_it_does_not_bring_back_a_budget_that_was_forgotten(books, forgotten, left):
    settle(books, "estimate", "a/b", ESTIMATE, labels=LABELS)
    books.forget("a", forgotten)
    settle(books, "correction", "a/b", CORRECTION, labels=LABELS)
    assert spent_in_each_period(books, "a/b") == {0}
    assert [key for key, _ in books.budgets()] == left
