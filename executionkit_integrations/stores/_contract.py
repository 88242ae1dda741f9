"""The contract that every store keeps. A store applies entries to counters, and knows no rates."""

from collections.abc import Collection, Iterator, Sequence
from typing import Literal, Protocol

from .._values.errors import StoreUnavailableError
from .._values.usage import Tally
from ._types import (
    Account,
    Balance,
    Clearing,
    Entry,
    Keys,
    Label,
    Outcome,
    Ranking,
    Row,
    Selection,
    Write,
)

# "create" makes the file or the tables on first use. "write" and "read" fail if they are absent,
# and "read" is for a caller that will not write, and must leave no trace.
Access = Literal["create", "write", "read"]


class Store(Protocol):
    """Entries and counters for trees of budgets. `root` is the key of a tree's top budget.

    The counters are a *total* for each budget and period, and a *row* for each budget, day,
    model and step. Both include the budget's descendants.

    - Making a store does no I/O. Each method is safe after a fork, and from any thread.
    - Each method that writes is atomic, is serial with the tree's other writes, and can be
      repeated. So a store sends it again when a connection or a reply is lost.
    - Only a method that writes migrates an earlier format. The others read it as it is.
    - No method holds up `write` for more than a moment, so long listings are read in pages, and
      need not be a snapshot.
    - Leases and expiry follow the store's own clock, not the calling process's. An open entry is
      *overdue* once its lease has ended.
    - Every failure is a StoreUnavailableError within the store's timeout, with no password in it.
      In a listing, each page has that long. Only a write that no retry could store, such as one
      whose count is out of range, raises anything else.
    """

    @property
    def identity(self) -> str:
        """Equal for stores that hold the same data. It has no password, so it can be shown."""

    @property
    def target(self) -> object:
        """What `open_store` takes to open this store in another process. Builtins only."""

    def write(self, writes: Sequence[Write]) -> Sequence[Outcome | StoreUnavailableError]:
        """Make the writes in order, in one round trip. An error in the list is one tree's alone.

        1. If the tree has an overdue entry, nothing is written and the verdict is "overdue".
           Writes of LAPSED entries are exempt, as they are how the caller mends that.
        2. An entry changes nothing, and is "done", if its revision has not risen. So is one that
           is neither OPEN nor SETTLED, if no earlier revision is stored.
        3. An OPEN entry is "refused" unless every limit is kept. It then reserves its amounts in
           the slot's five periods. A credit is "refused" if its budget has the receipt.
        4. Any other entry releases its amounts if it was open, takes its earlier shares off the
           counters, and adds its own. A new step past the day's limit gets the row OTHER_STEPS.
        5. A share that `clear` has erased is not taken off again, so no counter goes below 0.
           A revision above SETTLED does not bring it back, though a lapsed call's settle does.
        6. The balances are from before an OPEN entry, and after any other. Labels are stored.

        An id is known until its entry's `keep_until`. A store with no journal need keep the
        shares only of provisional entries, and ignores a higher revision of any other.
        """

    def renew(self, root: str, entry_ids: Sequence[str], lease: float) -> None:
        """Let those of these entries that are open, and not overdue, last `lease` seconds more."""

    def override(self, root: str, budget: str, cap: int | None) -> None:
        """None removes it."""

    def mark(self, root: str, account: Account, name: str, token: str) -> bool:
        """Set an alert's mark, unless it is set. Returns whether it has this token."""

    def clear(self, root: str, budgets: Sequence[str], clearing: Clearing) -> None:
        """Clear a page of budgets. Forgetting the root also removes the tree's sets of steps."""

    def forget_calls(self, root: str, keys: Keys) -> bool:
        """Take some of these budgets' calls out of every journal. Returns whether more are left."""

    def drop_expired(self, roots: Collection[str], now: int) -> bool:
        """Remove a few hundred things whose time has passed, both by `now` and by its own clock.

        So one worker's fast clock drops nothing that is live. What is reserved is never removed.
        A store may look in other trees too. Returns whether more may be left.
        """

    def read(self, root: str, accounts: Sequence[Account]) -> tuple[list[Balance], list[Entry]]:
        """Each account's balance as stored, and the tree's overdue entries, at one moment."""

    def holds(self, root: str, which: Literal["live", "overdue"]) -> list[Entry]:
        """The tree's open entries of one kind."""

    def journal(
        self, root: str, budget: str, since: float, until: float, run_id: str | None
    ) -> Iterator[Entry]:
        """The entries with details that still count in a budget, by their time and then their id.

        `since` is inclusive and `until` is not. A store with no journal raises `no_journal` at
        once, and not when the result is first read.
        """

    def sums(self, root: str, selection: Selection) -> Iterator[Row]:
        """Summed in the store, in any order. A group may come in parts, and may be all zeros."""

    def totals(self, root: str, keys: Keys, period: str) -> Iterator[tuple[str, Tally]]:
        """Each budget's total, in any order. It may be all zeros."""

    def ranking(self, root: str, budget: str, period: str, count: int) -> Iterator[Ranking]:
        """One for each page of descendants, with at least its `count` dearest. Ties go by key."""

    def budgets(self, root: str, keys: Keys) -> Iterator[tuple[str, Label | None]]:
        """The key and label of each budget of which anything is stored, in the order of the keys.

        The caller may clear them as it goes.
        """

    def roots(self) -> list[str]:
        """The key of every tree of which anything is stored."""

    def close(self) -> None:
        """Drop connections. The next use opens them again."""
