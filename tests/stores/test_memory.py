"""What only the memory store must survive: being broken into at any line."""

import itertools
import sys

import pytest

from executionkit_integrations.stores import _memory
from tests.stores.books import NOW, balance, books_at, reserve, rows, settle


def breaking_in(line_number, intruder, work):
    """Run `work`, and `intruder` before one of the store's lines. False if it has too few."""
    lines = itertools.count()

    def trace(frame, event, _):
        if frame.f_code.co_filename != _memory.__file__:
            return None
        if event == "line" and next(lines) == line_number:
            intruder()
        return trace

    before = sys.gettrace()
    sys.settrace(trace)
    try:
        work()
    finally:
        sys.settrace(before)
    return next(lines) > line_number


def with_two_open_calls():
    books = books_at(None)
    for call in "xy":
        reserve(books, call, "a/b", 10)
    return books


def assert_totals(books, spent, reserved):
    for budget in ("a", "a/b"):
        assert {balance(books, budget, period) for period in NOW.periods} == {(spent, reserved)}
        assert [row.tally.cost for row in rows(books, budget)] == [spent]


def settle_inside_a_settle(line_number):
    books = with_two_open_calls()
    reached = breaking_in(
        line_number,
        lambda: settle(books, "y", "a/b", 4),
        lambda: settle(books, "x", "a/b", 3),
    )
    if reached:
        assert_totals(books, 7, 0)
    return reached


def interrupt_and_send_again(line_number):
    def interrupt():
        raise KeyboardInterrupt

    books = with_two_open_calls()
    try:
        reached = breaking_in(line_number, interrupt, lambda: settle(books, "x", "a/b", 3))
    except KeyboardInterrupt:
        reached = True
    settle(books, "x", "a/b", 3)
    assert_totals(books, 3, 10)
    return reached


@pytest.mark.parametrize("trial", [settle_inside_a_settle, interrupt_and_send_again])
def test_a_settle_that_is_broken_into_at_any_line_counts_once(trial):
    assert len(list(itertools.takewhile(trial, itertools.count()))) > 100
