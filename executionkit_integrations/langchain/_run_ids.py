"""Which run an event is about: the open ones, and those that ended lately."""

from collections import OrderedDict
from collections.abc import Sequence
from typing import Any

from .._tracker.route import BudgetId
from . import _internals

_MOST_RECENT = 1024

open_runs: dict[object, Any] = {}
recent: OrderedDict[object, Sequence[BudgetId]] = OrderedDict()  # With where each counted.
_ids_are_reused = False


class _Twin:
    """The key of a run to which the user gave another run's id. Each has its own handler list."""

    def __init__(self, key: object, manager: Any) -> None:
        self._handlers = getattr(manager, "handlers", None)
        self._identity = (key, id(self._handlers))

    def __hash__(self) -> int:
        return hash(self._identity)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Twin) and other._identity == self._identity


def key_of(run_id: Any, manager: Any = None) -> object:
    """`manager` is the run's callback manager, if it is not the one that is calling us."""
    # We hold no reference to the id itself, so as to see when LangChain drops it.
    key = getattr(run_id, "int", run_id)
    if _ids_are_reused:
        twin = _Twin(key, manager or _internals.calling_manager())
        if twin in open_runs or twin in recent:
            return twin
    return key


def twin_of(key: object) -> object:
    """In a start callback: another key, as this one is taken."""
    global _ids_are_reused
    _ids_are_reused = True
    return key if isinstance(key, _Twin) else _Twin(key, _internals.calling_manager())


def remember(key: object, counted_in: Sequence[BudgetId]) -> None:
    recent[key] = counted_in
    if len(recent) > _MOST_RECENT:
        recent.popitem(last=False)
