"""An estimate that is corrected, also after its budget was reset or forgotten."""

import pytest

from executionkit_integrations._values.usage import Tally
from tests.stores.books import NOW, charge, entry_for, read, rows, settle

ESTIMATE = Tally(10, estimated=10, output_tokens=4000, calls=1)
TRUTH = Tally(3, output_tokens=10, calls=1)


def estimate(books):
    """Returns a function that corrects it."""
    entry = entry_for("call", "a/b", ESTIMATE)
    books.rewrite([entry])
    return lambda: books.rewrite([entry.corrected(charge("a/b", TRUTH))] * 2)


def spent_in_each_period(books, budget):
    return {read(books, budget, period).spent for period in NOW.periods}


def test_it_takes_the_place_of_the_estimate_once(books):
    estimate(books)()
    assert {read(books, "a", period).tally for period in NOW.periods} == {TRUTH}
    assert [row.tally for row in rows(books, "a", depth=None)] == [TRUTH, TRUTH]


def test_it_takes_nothing_from_an_hour_that_was_reset_apart_from_its_row(books):
    correct = estimate(books)
    books.reset("a", "a/b", NOW, "hour")
    correct()
    assert min(read(books, "a/b", NOW.period("hour")).tally) == 0
    assert read(books, "a/b", NOW.day).tally == TRUTH


@pytest.mark.parametrize(("per", "spent_since"), [(None, 20), ("day", 20), ("day", 0)])
def test_it_takes_nothing_from_a_budget_that_was_reset(books, per, spent_since):
    correct = estimate(books)
    books.reset("a", "a/b", NOW, per)
    settle(books, "later", "a/b", spent_since)
    correct()
    assert spent_in_each_period(books, "a/b") == {spent_since}
    assert [row.tally for row in rows(books, "a/b")] == [Tally(spent_since, calls=1)]
    assert spent_in_each_period(books, "a") == {3 + spent_since}


@pytest.mark.parametrize(("forgotten", "left"), [("a/b", ["a"]), ("a", [])])
def test_it_does_not_bring_back_a_budget_that_was_forgotten(books, forgotten, left):
    correct = estimate(books)
    books.forget("a", forgotten)
    correct()
    assert spent_in_each_period(books, "a/b") == {0}
    assert [key for key, _ in books.budgets()] == left
