"""One store as this process uses it: its open calls, its waiters and its listeners."""

import os
import time
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple, Protocol, TypeVar
from weakref import WeakValueDictionary

from .._values.errors import StoreUnavailableError
from ..stores._base import Account, Balance, Entry, Hold, Limit, Store
from ..stores._memory import MemoryStore
from .waiting import Lines

IDLE_SECONDS = 600.0  # How long a reservation outlives its call's last progress.

T = TypeVar("T")


class _Process:
    """A name for this process that no other has, not even a fork of it."""

    def __init__(self) -> None:
        self.rename()
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self.rename)

    def rename(self) -> None:
        self.name = os.urandom(9).hex()


process = _Process()


class OpenCall(Protocol):
    progress_at: float
    thread: int
    task: object

    def is_stalled(self, now: float) -> bool: ...

    def share(self, store: str, budget: str, period: str, in_full: bool) -> tuple[int, int]:
        """What it holds in an account, and what it counts as while it cannot finish."""


class Settlement(NamedTuple):
    root: str
    hold_id: str
    budgets: Collection[str]
    entry: Entry | None
    watch: Sequence[Account] = ()
    # Gets what the watched accounts have spent, on whichever thread the settle lands.
    then: Callable[[list[int]], None] | None = None


class Ledger:
    """The ledger of a memory store. Nothing in it blocks or fails."""

    is_shared = False
    poll_seconds = 0.2

    def __init__(self, store: Store | None = None) -> None:
        self._store = store or MemoryStore()
        self.identity = self._store.identity
        # Opaque here: the tracker keeps its listeners in it, by budget.
        self.listeners: WeakValueDictionary[str, Any] | None = None
        self._start_in_this_process()

    def _start_in_this_process(self) -> None:
        self._process = process.name
        self.lines = Lines()
        self.open_calls: dict[str, tuple[str, OpenCall]] = {}  # By hold id, with its root.

    @property
    def store(self) -> Store:
        if self._process is not process.name:
            raise StoreUnavailableError(
                "This budget is kept in the memory of another process, so it cannot count or cap "
                "calls here. Give it a name and a store, such as store='sqlite:///spend.db', or "
                "make the tracker in this process."
            )
        return self._store

    def is_down(self, root: str) -> bool:
        """Whether the last write to this tree failed."""
        return False

    def reserve(
        self, root: str, hold: Hold, limits: Sequence[Limit], call: OpenCall
    ) -> tuple[bool, list[Balance]]:
        result = self.store.reserve(root, hold, limits, IDLE_SECONDS)
        if result[0]:
            self.open_calls[hold.id] = (root, call)
        return result

    def settle(self, settlement: Settlement) -> list[int] | None:
        """Returns what the watched accounts have spent, or None if the settle will land later."""
        root, hold_id, budgets, entry, watch, then = settlement
        spent = self.store.settle(root, hold_id, entry, watch)
        self.open_calls.pop(hold_id, None)
        if self.lines.by_budget:
            self.lines.wake(budgets)
        if then:
            then(spent)
        return spent

    def note_progress(self, root: str, hold_id: str) -> None:
        self._store.renew(root, (hold_id,), IDLE_SECONDS)

    def live_calls(self) -> list[OpenCall]:
        """The open calls whose reservations have not lapsed."""
        oldest = time.monotonic() - IDLE_SECONDS
        calls = []
        for hold_id, (_, call) in self.open_calls.copy().items():
            if call.progress_at > oldest:
                calls.append(call)
            else:
                self.open_calls.pop(hold_id, None)
        return calls

    async def run(self, work: Callable[[], T], undo: Callable[[], object] | None = None) -> T:
        """Do work on the store without blocking the event loop.

        If the caller stops waiting after the work has begun, `undo` is called when it ends.
        """
        return work()

    def briefly(self, work: Callable[[], T]) -> T | None:
        """Do work on the store from sync code. On an event loop, None if it takes long."""
        return work()

    def flush(self, root: str) -> None:
        """Land the settles that a tree is still owed, so that a read includes them."""

    def close(self) -> None:
        pass

    def __reduce__(self) -> tuple[Any, ...]:
        # Pickling must succeed: LlamaIndex deletes whatever it cannot pickle from a model.
        token = f"{self._process}-{self.identity}"
        _pickled[token] = self
        return _unpickle, (token,)


_pickled: WeakValueDictionary[str, Ledger] = WeakValueDictionary()


def _unpickle(token: str) -> Ledger:
    ledger = _pickled.get(token)
    if ledger is None:
        ledger = Ledger()
        ledger._process = "another"
    return ledger
