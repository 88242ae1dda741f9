"""One store as this process uses it: its open calls, its waiters and its listeners."""

import itertools
import os
import time
from collections.abc import Callable, Sequence
from typing import Any, Protocol, TypeVar
from weakref import WeakValueDictionary, ref

from .._books.books import Books
from .._values.errors import StoreUnavailableError
from ..stores._contract import Store
from ..stores._memory import MemoryStore
from ..stores._types import Account, Balance, Entry, Limit, Write
from .queues import WaitQueues

IDLE_SECONDS = 600.0  # How long a reservation outlives its call's last progress.
_WHILE_THE_PROCESS_LIVES = 1e9

T = TypeVar("T")
# Gets the balances of a settle that the store answers after its caller has gone on.
OnLate = Callable[[list[Balance]], None]


class _Process:
    """A name for this process that no other has, not even a fork of it."""

    def __init__(self) -> None:
        self.rename()
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self.rename)

    def rename(self) -> None:
        self.name = os.urandom(9).hex()


process = _Process()
_serial = itertools.count()


def new_id() -> str:
    return f"{process.name}{next(_serial):06x}"


class OpenCall(Protocol):
    @property
    def progress_at(self) -> float:
        """When it last showed that it is alive, by `time.monotonic`."""


class StoreClient:
    """The client of a memory store, where nothing blocks. `SharedClient` extends it."""

    is_shared = False
    poll_seconds = 0.2

    def __init__(self, store: Store | None = None) -> None:
        self._store = store or MemoryStore()
        self._books = Books(self._store)
        self.identity = self._store.identity
        # The tracker keeps its listeners here, by budget key.
        self.listeners: WeakValueDictionary[str, Any] | None = None
        self._swept_at: int | None = None  # The hour in which expired things were last removed.
        self._start_in_this_process()

    def _start_in_this_process(self) -> None:
        self._process = process.name
        self.queues = WaitQueues()
        # By hold id, with its root. Weak, so that a call which is dropped can release its hold.
        self.open_calls: dict[str, tuple[str, ref[OpenCall]]] = {}

    @property
    def books(self) -> Books:
        if self._process is not process.name:
            raise StoreUnavailableError(
                "This budget is kept in the memory of another process, so it cannot count or cap "
                "calls here. Give it a name and a store, such as store='sqlite:///spend.db', or "
                "make the tracker in this process."
            )
        return self._books

    def is_down(self, root: str) -> bool:
        """Whether the last write to this tree failed."""
        return False

    def last_failure(self, root: str) -> StoreUnavailableError | None:
        """Why this tree is down, if it is."""
        return None

    @property
    def owes_too_much(self) -> bool:
        """Whether so many costs wait for the store that no call may go on without it."""
        return False

    def reserve(
        self, hold: Entry, limits: Sequence[Limit], call: OpenCall
    ) -> tuple[bool, list[Balance]]:
        """Whether the hold was taken, and each limit's balance without it.

        Raises:
            StoreUnavailableError: The hold then needs no release.
        """
        # A hold that would lapse at no cost is an agent's answer, which its run releases.
        lease = IDLE_SECONDS if hold.estimate else _WHILE_THE_PROCESS_LIVES
        verdict, balances = self.books.write(Write(hold.root, hold, limits, lease))
        if verdict == "done":
            self.open_calls[hold.id] = (hold.root, ref(call))
        return verdict == "done", balances

    def settle(self, write: Write, on_late: OnLate | None = None) -> list[Balance] | None:
        """Returns the balances of its limits, or None if the settle will land later."""
        balances = self.books.write(write).balances
        if entry := write.entry:
            self.open_calls.pop(entry.id, None)
            self._sweep(write.root, entry.slot.hour)
        self._wake_waiters(write)
        return balances

    async def asettle(self, write: Write, on_late: OnLate | None = None) -> list[Balance] | None:
        return self.settle(write, on_late)

    def read(self, root: str, accounts: Sequence[Account]) -> list[Balance]:
        """The balances, with all that this process has settled."""
        return self.books.read(root, accounts)

    def note_progress(self, hold: Entry) -> None:
        self._books.renew(hold.root, (hold.id,), IDLE_SECONDS)

    def live_calls(self) -> list[OpenCall]:
        """The open calls whose reservations have not lapsed."""
        oldest = time.monotonic() - IDLE_SECONDS
        calls = []
        for hold_id, (_, reference) in self.open_calls.copy().items():
            call = reference()
            if call and call.progress_at > oldest:
                calls.append(call)
            else:
                self.open_calls.pop(hold_id, None)
        return calls

    async def run(self, work: Callable[[], T], undo: Callable[[], object] | None = None) -> T:
        """Do work on the store without blocking the event loop.

        Args:
            undo: Given for work that a cancelled caller no longer wants, such as a reserve or a
                read. Such work is dropped if it has not begun, and otherwise undone when it
                ends. Work without it always runs.
        """
        return work()

    def briefly(self, work: Callable[[], T]) -> T | None:
        """Do work on the store from sync code. On an event loop, None if it takes long."""
        return work()

    def flush(self, root: str) -> None:
        """Land the settles that a tree is still owed, so that a read includes them."""

    def close(self) -> None:
        pass

    def token(self) -> str:
        """What a pickle holds in place of a memory store, which cannot leave its process."""
        token = f"{self._process}-{self.identity}"
        _by_token[token] = self
        return token

    def _wake_waiters(self, write: Write) -> None:
        if self.queues.by_budget:
            self.queues.wake(write.entry.budgets if write.entry else write.labels)

    def _sweep(self, root: str, hour: int) -> None:
        """Things expire on the hour, and each call then removes a few."""
        is_due = self._swept_at not in (None, hour)
        if not (is_due and self._store.drop_expired([root], hour)):
            self._swept_at = hour


_by_token: WeakValueDictionary[str, StoreClient] = WeakValueDictionary()


def client_of(token: str) -> StoreClient:
    """In another process, a client that refuses every use. Loading the pickle must succeed."""
    client = _by_token.get(token)
    if client is None:
        client = StoreClient()
        client._process = "another process"  # So that `books` refuses.
    return client
