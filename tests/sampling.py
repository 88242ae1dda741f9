"""Marks the wide matrices, which the quick run leaves to `nox -t matrix`."""

from collections import defaultdict

import pytest

from tests.release.conftest import FIRST

MOST_QUICK_CASES = 5


def mark_matrices(items):
    """Of a test's combinations, a few stay quick, which use as many of its values as they can."""
    cases_of = defaultdict(list)
    for item in items:
        if hasattr(item, "callspec") and not item.get_closest_marker("matrix"):
            if _is_slow_variant(item):
                item.add_marker(pytest.mark.matrix)
            else:
                cases_of[item.parent, item.originalname].append(item)
    for cases in cases_of.values():
        for item in _beyond_a_sample(cases):
            item.add_marker(pytest.mark.matrix)


def _is_slow_variant(item):
    """Outside the stores' own tests, SQLite stands for all stores, and one release for both."""
    values = set(item.callspec.id.split("-"))
    return item.path.parent.name != "stores" and bool(values & {"redis", "postgres", FIRST})


def _beyond_a_sample(cases):
    # A case's id joins those of its values, so unlike their indices these parts repeat.
    unused = {item: set(enumerate(item.callspec._idlist)) for item in cases}
    while any(unused.values()) and len(cases) - len(unused) < MOST_QUICK_CASES:
        used = unused.pop(max(unused, key=lambda item: len(unused[item])))
        for values in unused.values():
            values -= used
    return unused
