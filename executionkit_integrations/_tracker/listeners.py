"""Subscribers and alerts. A callback that fails breaks neither the call nor the totals."""

import inspect
import os
import threading
from collections.abc import Callable, Iterable
from fractions import Fraction
from typing import Any
from weakref import WeakSet, WeakValueDictionary

from .._values.errors import StoreUnavailableError
from .._values.names import is_within
from .._values.periods import Slot
from .._values.records import CallRecord, Status
from .._values.warn import logger
from .budget import Budget
from .ledger import Ledger

_lock = threading.RLock()


class Listeners:
    """The callbacks given to one tracker object. They hear every call in its budget."""

    def __init__(self, budget: Budget) -> None:
        self.budget = budget
        self.subscribers: dict[object, Callable[[CallRecord], object]] = {}
        self.alerts: dict[Fraction, tuple[Callable[[Status], object], ...]] = {}
        self.fired: dict[Fraction, str] = {}  # The period in which each alert last fired.
        if budget.ledger.listeners is None:
            budget.ledger.listeners = WeakValueDictionary()
        self._peers = budget.ledger.listeners.setdefault(budget.key, WeakSet())
        self._peers.add(self)

    def subscribe(self, callback: Callable[[CallRecord], object]) -> Callable[[], None]:
        def unsubscribe() -> None:
            with _lock:
                others = self.subscribers.items()
                self.subscribers = {key: each for key, each in others if key is not unsubscribe}

        with _lock:
            self.subscribers = self.subscribers | {unsubscribe: _checked(callback)}
        return unsubscribe

    def add_alert(self, fraction: Fraction, callback: Callable[[Status], object]) -> None:
        with _lock:
            callbacks = (*self.alerts.get(fraction, ()), _checked(callback))
            self.alerts = self.alerts | {fraction: callbacks}

    def check_alerts(self, slot: Slot, spent: int) -> None:
        budget = self.budget
        account = budget.account(slot)
        for fraction, callbacks in sorted(self.alerts.items()):
            if budget.cap is None or spent < fraction * budget.cap:
                self.fired.pop(fraction, None)  # Another process may have reset the budget.
            elif self.fired.get(fraction) != account[1]:
                try:
                    status = budget.status()
                    token = os.urandom(8).hex()
                    is_first = budget.ledger.store.claim(budget.root, account, str(fraction), token)
                except StoreUnavailableError as error:
                    logger.warning("An alert will be tried again after the next call. %s", error)
                    return
                self.fired[fraction] = account[1]
                if is_first:
                    call_each(callbacks, status)


def listeners_of(budget: Budget) -> Listeners:
    with _lock:
        if budget.listeners is None:
            budget.listeners = Listeners(budget)
    listeners: Listeners = budget.listeners
    return listeners


def listening_to(ledger: Ledger, key: str) -> list[Listeners]:
    with _lock:
        return list(ledger.listeners.get(key, ())) if ledger.listeners else []


def renew_alerts(budget: Budget) -> None:
    """After a reset, let the alerts of this budget and its descendants fire again."""
    with _lock:
        for key, peers in list((budget.ledger.listeners or {}).items()):
            if is_within(key, budget.key):
                for listeners in peers:
                    listeners.fired.clear()


def call_each(callbacks: Iterable[Callable[[Any], object]], argument: object) -> None:
    for callback in callbacks:
        try:
            callback(argument)
        except Exception:
            logger.exception("A tracker's callback failed. The totals are not affected.")


def _checked(callback: Callable[[Any], object]) -> Callable[[Any], object]:
    if not callable(callback) or inspect.iscoroutinefunction(callback):
        raise TypeError(
            "callback must be a plain function of one argument. To run async code, schedule it "
            "from one, with asyncio.run_coroutine_threadsafe."
        )
    return callback
