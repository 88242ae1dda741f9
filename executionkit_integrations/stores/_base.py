"""The contract that every store keeps. Stores know ids and integers, never rates."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

from .._values.periods import Per, Slot
from .._values.usage import Tally

MAX_STEPS_PER_DAY = 200
OTHER_STEPS = "(other)"

Account = tuple[str, str]  # A budget's key and a period's id.
Limit = tuple[str, str, int]  # An account, and the most that spent + reserved may be now.
Balance = tuple[int, int]  # Spent and reserved.


class Label(NamedTuple):
    """How a budget was last set up. For display only."""

    max_cost: int | None
    per: Per | None
    timezone: str


class Entry(NamedTuple):
    """What one call adds to the budgets of one tree."""

    slot: Slot
    hourly: bool  # Whether its rows keep the hour as well as the day.
    keep_until: int  # When its rows may be dropped, in seconds since the epoch.
    model: str
    step: str
    tallies: Sequence[tuple[str, Tally]]  # By budget key, ancestors included, none twice.
    labels: Sequence[tuple[str, Label]]  # By budget key; other budgets keep the label they have.


class Hold(NamedTuple):
    """One call's reservation in the budgets of one tree."""

    id: str
    slot: Slot
    amounts: Sequence[tuple[str, int]]  # By budget key, ancestors included, none twice.
    estimate: Callable[[], Entry]  # What to book if the lease ends.


class OpenHold(NamedTuple):
    model: str
    step: str
    amount: int


class Row(NamedTuple):
    """What a budget spent, its descendants included, on one day, model and step."""

    budget: str
    day: str
    hour: int  # 0 unless the entries were hourly.
    model: str
    step: str
    tally: Tally


class Store(Protocol):
    """Totals and reservations for trees of budgets. `root` is the key of a tree's top budget.

    - Each method is atomic, and safe from any thread and after a fork. Listings (`rows`,
      `budgets`) may be read in pages, and `reset` may go one budget at a time.
    - An amount for a budget counts in all five periods of its slot, so totals do not depend on
      the `per` that the writer used. A store never works out ancestors: it is told each budget.
    - Totals of past periods may be dropped a week after they end. Rows stay until `keep_until`.
    - In one tree and day, steps after the first MAX_STEPS_PER_DAY are kept as OTHER_STEPS.
    - A hold whose lease has ended is *lapsed*: its amounts are no longer reserved and its
      estimate is booked. No result ever shows such a hold as reserved.
    - Sending any write again changes nothing, as long as its id is among the recent ones.
    - Two stores are equal if they reach the same data with the same settings and timeout.
    - Every failure is a StoreUnavailableError within the store's timeout, with no password in it.
    """

    @property
    def identity(self) -> str:
        """Equal for stores that hold the same data. It has no password, so it can be shown."""

    def reserve(
        self, root: str, hold: Hold, limits: Sequence[Limit], lease: float
    ) -> tuple[bool, list[Balance]]:
        """Take the hold for `lease` seconds if every limit is kept, or else write nothing.

        Returns whether it was taken, and each limit's balance without it. A ceiling may be
        negative. For an id that is already known, it takes nothing and returns True.
        """

    def settle(
        self, root: str, hold_id: str, entry: Entry | None, watch: Sequence[Account]
    ) -> list[int]:
        """End the hold, if there is one, and book the entry; None only releases.

        If the hold had lapsed, its estimate is taken back first. Returns what each watched
        account has spent afterwards.
        """

    def read(self, root: str, accounts: Sequence[Account]) -> list[tuple[Tally, int]]:
        """Each account's total and what is reserved in it."""

    def renew(self, root: str, hold_ids: Sequence[str], lease: float) -> None:
        """Let those of these holds that are still open last `lease` seconds from now."""

    def holds(self, root: str, budget: str) -> list[OpenHold]:
        """The open holds in a budget, named by their estimates' model and step."""

    def rows(
        self, root: str, budget: str, first_day: str, last_day: str, *, descendants: bool
    ) -> list[Row]:
        """A budget's rows for these days, inclusive, and on request its descendants' rows."""

    def budgets(self) -> list[tuple[str, Label | None]]:
        """The key and label of every budget that has a total or a label, in all trees."""

    def claim(self, root: str, account: Account, name: str, token: str) -> bool:
        """Whether `token` is the first to claim this name in this account."""

    def reset(self, root: str, budget: str, slot: Slot, per: Per | None) -> None:
        """Forget the period of this kind around `slot`, for a budget and its descendants.

        Their rows in the period go, and are taken off their totals of every period. Their totals
        for this period and for the slot's hour become zero, and their claims go. Open holds stay.
        An estimate that was forgotten here is not taken back from them by a late settle.
        """

    def close(self) -> None:
        """Drop connections. The next use opens them again."""
