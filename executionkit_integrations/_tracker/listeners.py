"""The callbacks that users give a tracker, and which of them a charge makes due."""

import os
import threading
from collections.abc import Callable, Iterator
from fractions import Fraction
from typing import Any, Literal
from weakref import WeakSet, WeakValueDictionary

from .._values.errors import StoreUnavailableError
from .._values.periods import Slot
from .._values.records import Status
from .._values.warn import logger
from ..stores._types import Balance
from .budget import Budget, BudgetId
from .waits import run_sync

Callback = Callable[[Any], object]
Topic = Literal["call", "refusal"] | Fraction  # An alert's topic is its share of the cap.

_lock = threading.RLock()
# Each tracker object keeps its own listeners alive, and they keep the set that they are in.
_by_budget: WeakValueDictionary[BudgetId, WeakSet["Listeners"]] = WeakValueDictionary()


class Listeners:
    """The callbacks given to one tracker object. They hear every call in its budget."""

    def __init__(self, budget: Budget) -> None:
        self.budget = budget
        self.subscriptions: dict[object, tuple[Topic, Callback]] = {}
        # By alert: the period in which it was last found to have fired, in any process.
        self._fired_in: dict[Fraction, str] = {}
        self._back_under: set[Fraction] = set()  # Those whose mark has since risen above the spend.
        self._peers = _by_budget.setdefault(budget.id, WeakSet())
        self._peers.add(self)

    @property
    def alerts(self) -> set[Fraction]:
        topics = (topic for topic, _ in self.subscriptions.copy().values())
        return {topic for topic in topics if isinstance(topic, Fraction)}

    def callbacks(self, topic: Topic) -> list[Callback]:
        return [callback for its, callback in self.subscriptions.copy().values() if its == topic]

    def alerts_after(self, slot: Slot, added: int, balance: Balance) -> list[tuple[Fraction, bool]]:
        """The alerts that may be due, each with whether the added cost reached its mark."""
        cap = balance.cap_in_force(self.budget.max_cost)
        _, period = self.budget.account(slot)
        spent_before = balance.spent - added
        due = []
        for fraction in sorted(self.alerts):
            if cap is None or balance.spent < fraction * cap:
                if self._fired_in.pop(fraction, None) == period:
                    self._back_under.add(fraction)
                continue
            has_crossed = spent_before < fraction * cap or fraction in self._back_under
            if has_crossed or self._fired_in.get(fraction) != period:
                due.append((fraction, has_crossed))
        return due

    def fire(
        self, fraction: Fraction, has_crossed: bool, slot: Slot, balance: Balance
    ) -> Iterator[tuple[Callback, Status]]:
        """An alert's callbacks, if the store says that no other process has had them.

        An alert fires the first time in a period, and then once for each cap whose mark the
        spend crosses from below.
        """
        budget = self.budget
        account = budget.account(slot)
        cap = balance.cap_in_force(budget.max_cost)

        def mark(name: str) -> bool:
            return budget.client.books.mark_alert(budget.root, account, name, os.urandom(8).hex())

        try:
            status = run_sync(budget.status())
            is_ours = (mark(str(fraction)) or has_crossed) and mark(f"{fraction} of {cap}")
        except StoreUnavailableError as error:
            logger.warning("An alert will be tried again after the next call. %s", error)
            self._fired_in.pop(fraction, None)
            if has_crossed:
                self._back_under.add(fraction)
            return
        self._fired_in[fraction] = account[1]
        self._back_under.discard(fraction)
        if is_ours:
            yield from ((callback, status) for callback in self.callbacks(fraction))


def subscribe(budget: Budget, topic: Topic, callback: Callback) -> Callable[[], None]:
    """Returns a function that removes the callback again."""
    if not callable(callback):
        raise TypeError(
            "callback must be a plain function or an async one, of one argument, "
            f"not {type(callback).__name__}."
        )
    with _lock:
        budget.listeners = budget.listeners or Listeners(budget)
    subscriptions, subscription = budget.listeners.subscriptions, object()
    subscriptions[subscription] = (topic, callback)

    def unsubscribe() -> None:
        subscriptions.pop(subscription, None)

    return unsubscribe


def listening_to(budget: BudgetId) -> list[Listeners]:
    """The listeners of every tracker object in this process that stands for this budget."""
    peers = _by_budget.get(budget)
    if peers is None:
        return []
    with _lock:
        return list(peers)


def callbacks_for(budget: BudgetId, topic: Topic) -> list[Callback]:
    """Each once, as one function may have been given to several of those objects."""
    callbacks: list[Callback] = []
    for listeners in listening_to(budget):
        for callback in listeners.callbacks(topic):
            if callback not in callbacks:  # Not a set, as a callback need not be hashable.
                callbacks.append(callback)
    return callbacks
