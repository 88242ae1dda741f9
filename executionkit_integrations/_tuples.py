"""A quick way to make named tuples, for the few that every call makes."""

from collections.abc import Callable
from typing import Any, TypeVar

_Tuple = TypeVar("_Tuple")

# `make(Point, (x, y))` is `Point(x, y)` in a third of the time. Every field must be given.
make: Callable[[type[_Tuple], Any], _Tuple] = tuple.__new__  # type: ignore[assignment]
