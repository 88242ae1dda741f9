"""One store as this process uses it, and the calls that are open in it."""

import itertools
import os
import time
from collections.abc import Callable, Sequence
from typing import Protocol, TypeVar
from weakref import WeakValueDictionary, ref

from .._books.books import Books
from .._values.errors import StoreUnavailableError
from ..stores._contract import Store
from ..stores._memory import MemoryStore
from ..stores._types import Account, Balance, Entry, Limit, Outcome, Write
from . import queues
from .waits import Wait, Work

IDLE_SECONDS = 600.0  # How long a reservation outlives its call's last progress.
_WHILE_THE_PROCESS_LIVES = 1e9

T = TypeVar("T")
OnLanding = Callable[[list[Balance]], None]  # Gets the balances of a settle's limits.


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


class OpenCalls:
    """The calls that have a hold in one store. A call that is dropped can still release it."""

    def __init__(self) -> None:
        self.by_hold: dict[str, tuple[str, ref[OpenCall]]] = {}  # Each with its hold's root.

    def live(self) -> dict[tuple[str, str], OpenCall]:
        """Those whose holds have not lapsed, by root and hold id. The rest are forgotten."""
        oldest = time.monotonic() - IDLE_SECONDS
        calls = {}
        for hold_id, (root, reference) in self.by_hold.copy().items():
            call = reference()
            if call and call.progress_at > oldest:
                calls[root, hold_id] = call
            else:
                self.by_hold.pop(hold_id, None)
        return calls

    def holds_active_within(self, seconds: float) -> dict[str, list[str]]:
        """Their ids, by root."""
        oldest = time.monotonic() - seconds
        by_root: dict[str, list[str]] = {}
        for (root, hold_id), call in self.live().items():
            if call.progress_at > oldest:
                by_root.setdefault(root, []).append(hold_id)
        return by_root


class StoreClient:
    """The client of a memory store, where nothing waits. `SharedClient` extends it."""

    is_shared = False
    poll_seconds = 0.2

    def __init__(self, store: Store | None = None) -> None:
        self._books = Books(store or MemoryStore())
        self.identity = self._books.store.identity
        self._process = process.name
        self._open_calls = OpenCalls()
        self._swept_at: int | None = None  # The hour in which expired things were last removed.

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

    def reserve(self, hold: Entry, limits: Sequence[Limit], call: OpenCall) -> Work[Outcome]:
        """The balances are those without the hold.

        Raises:
            StoreUnavailableError: The hold then needs no release.
        """
        yield from ()
        # A hold that would lapse at no cost is an agent's answer, which its run releases.
        lease = IDLE_SECONDS if hold.estimate else _WHILE_THE_PROCESS_LIVES
        outcome = self.books.write(Write(hold.root, hold, limits, lease))
        self._note_reserve(hold, ref(call), outcome)
        return outcome

    def settle(self, write: Write, on_landing: OnLanding | None = None) -> Wait | None:
        """Make a write, or queue it. It lands whether or not the caller waits for that."""
        self._note_settle(write, on_landing, self.books.write(write))
        if write.entry and write.entry.slot.hour != self._swept_at:
            self._sweep(write.root, write.entry.slot.hour)
        return None

    def read(self, root: str, accounts: Sequence[Account]) -> Work[list[Balance]]:
        """The balances, with all that this process has settled."""
        yield from ()
        return self.books.read(root, accounts)

    def note_progress(self, hold: Entry) -> None:
        self._books.renew(hold.root, (hold.id,), IDLE_SECONDS)

    def live_calls(self) -> list[OpenCall]:
        """The open calls whose reservations have not lapsed."""
        return list(self._open_calls.live().values())

    async def off_the_loop(self, change: Callable[[], object]) -> None:
        """Make a change by hand from async code. It goes on if its caller is cancelled."""
        change()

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

    def _note_reserve(self, hold: Entry, call: ref[OpenCall], outcome: Outcome) -> None:
        if outcome.verdict == "done":
            self._open_calls.by_hold[hold.id] = (hold.root, call)

    def _note_settle(self, write: Write, on_landing: OnLanding | None, outcome: Outcome) -> None:
        if write.entry:
            self._open_calls.by_hold.pop(write.entry.id, None)
        if queues.by_budget:
            queues.wake(self.identity, write.entry.budgets if write.entry else write.labels)
        if on_landing:
            on_landing(outcome.balances)

    def _sweep(self, root: str, hour: int) -> None:
        """Things expire on the hour, and each call then removes a few."""
        if self._swept_at is None or not self._books.store.drop_expired([root], hour):
            self._swept_at = hour


_by_token: WeakValueDictionary[str, StoreClient] = WeakValueDictionary()


def client_of(token: str) -> StoreClient:
    """In another process, a client that refuses every use. Loading the pickle must succeed."""
    client = _by_token.get(token)
    if client is None:
        client = StoreClient()
        client._process = "another process"  # So that `books` refuses.
    return client
