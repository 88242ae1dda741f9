"""What the books are made of. Money is in 1e-12, and a budget is named by its key."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple

from .._values.names import is_within
from .._values.periods import Per, Slot
from .._values.usage import Reply, Tally

Account = tuple[str, str]  # A budget's key and a period's id.
Grouping = Literal["day", "model", "step"]

# An entry's revisions. Any higher one is a correction or a new price.
OPEN, LAPSED, SETTLED = 0, 1, 2
_CORRECTION = 1_000_000
_KNOWN_SECONDS = 2 * 86400


class Label(NamedTuple):
    """How a budget was last set up. For display only."""

    max_cost: int | None
    per: Per | None
    timezone: str


class Balance(NamedTuple):
    """One budget's period, as the store has it."""

    tally: Tally = Tally()
    reserved: int = 0
    override: int | None = None  # The budget's, so the same in every period.
    credits: int = 0

    @property
    def spent(self) -> int:
        return self.tally.cost

    def cap_in_force(self, max_cost: int | None) -> int | None:
        """The override or else `max_cost`, plus credits. An override of 0 blocks."""
        if self.override == 0:
            return 0
        cap = max_cost if self.override is None else self.override
        return None if cap is None else cap + self.credits


@dataclass(slots=True)
class Limit:
    """Asks that spent + reserved + `need` be at most the cap in force, if there is one."""

    budget: str
    period: str
    max_cost: int | None
    need: int | None  # It may be negative. None asks nothing, and only reads the balance.
    is_ceiling: bool = False  # Whether `max_cost` holds whatever the override and the credits.

    def is_kept(self, balance: Balance) -> bool:
        cap = self.max_cost if self.is_ceiling else balance.cap_in_force(self.max_cost)
        if cap is None or self.need is None:
            return True
        return balance.spent + balance.reserved + self.need <= cap


@dataclass(slots=True)
class Details:
    """What the journal keeps of a call or a charge, beyond its sums. It has no prompt or reply."""

    kind: Literal["call", "charge"]
    id: str  # As in its `CallRecord`.
    time: float  # When it began, in seconds since the epoch.
    budget: str | None = None  # The key of its innermost named budget.
    asked: str = ""  # The model that was asked for. `Charge.model` is the one that answered.
    rate_key: str | None = None
    tags: Sequence[str] = ()
    labels: Mapping[str, str] = field(default_factory=dict)
    after: Sequence[str] = ()  # The tools whose results were new in its request.
    run_id: str | None = None
    is_embedding: bool = False
    # All that is needed to price it again. A charge has none, and a lapsed call may have none.
    replies: Sequence[Reply] = ()
    media: Sequence[Any] = ()  # For images and audio: kind, outputs, most tokens in and out.


@dataclass(slots=True)
class Charge:
    """What one call adds to the budgets of one tree. Times are in seconds since the epoch."""

    model: str
    step: str
    tallies: Mapping[str, Tally]  # By budget key, ancestors included. Each is a *share*.
    hourly: bool  # Whether its rows keep the hour as well as the day.
    rows_until: int  # When its rows may be dropped.
    entry_until: int  # When its entry may be dropped. It is never after `rows_until`.
    details: Details | None = None  # With none, it is not in the journal.


class Credit(NamedTuple):
    budget: str
    amount: int
    receipt: str | None  # A hex digest of the user's id. It counts once, until `forget`.


@dataclass(slots=True)
class Entry:
    """One call, charge or credit in one tree. All its revisions have the same first four fields.

    Attributes:
        id: Unique in the whole store, and plain ASCII.
        amounts: By budget key: what it reserves while it is open. Empty if it never was open.
        charge: What it counts as once it is no longer open. None is nothing.
        estimate: While it is open: what to book if its lease ends. None releases it at no cost.
        is_provisional: Whether a correction may follow, so that every store must remember it.
    """

    id: str
    root: str
    slot: Slot
    amounts: Mapping[str, int]
    revision: int
    charge: Charge | None = None
    estimate: Callable[[], Charge] | None = None
    credit: Credit | None = None
    is_provisional: bool = False

    @property
    def row_hour(self) -> int:
        return self.slot.hour if self.charge and self.charge.hourly else 0

    @property
    def tallies(self) -> Mapping[str, Tally]:
        return self.charge.tallies if self.charge else {}

    @property
    def details(self) -> Details | None:
        return self.charge.details if self.charge else None

    @property
    def budgets(self) -> list[str]:
        """Every budget that any of its revisions counts in."""
        return list({**self.amounts, **self.tallies})

    @property
    def keep_until(self) -> int:
        """Until when a store must know its id, so that a repeat changes nothing."""
        return self.charge.entry_until if self.charge else self.slot.hour + _KNOWN_SECONDS

    def follows(self, stored_revision: int | None, is_open: bool) -> bool:
        """Whether a store takes it, given what it has under this id. Not for an open entry."""
        if stored_revision is None:
            return is_open or self.revision == SETTLED
        return self.revision > stored_revision

    def shares(self, counted: Collection[str]) -> dict[str, Tally]:
        """What it adds to each budget, given those in which its earlier revision still counted."""
        keys = self.tallies if self.revision <= SETTLED else counted
        return {key: tally for key, tally in self.tallies.items() if key in keys}

    def lapsed(self) -> "Entry":
        charge = self.estimate() if self.estimate else None
        return Entry(
            self.id, self.root, self.slot, self.amounts, LAPSED, charge, is_provisional=True
        )

    def settled(self, charge: Charge | None) -> "Entry":
        return Entry(self.id, self.root, self.slot, self.amounts, SETTLED, charge)

    def corrected(self, charge: Charge) -> "Entry":
        """With better counts. It outranks any new price that was worked out from the old ones."""
        return replace(self, revision=self.revision + _CORRECTION, charge=charge)

    def repriced(self, charge: Charge) -> "Entry":
        """Only for a settled entry. A lapsed one's next revision is its call's settle."""
        return replace(self, revision=self.revision + 1, charge=charge)


@dataclass(slots=True)
class Write:
    """An entry to store, with limits to keep and to read. With no entry, it only labels."""

    root: str
    entry: Entry | None
    limits: Sequence[Limit] = ()
    lease: float = 0.0  # For an open entry, in seconds.
    labels: Mapping[str, Label] = field(default_factory=dict)  # By budget key.
    default_labels: Mapping[str, Label] = field(default_factory=dict)  # For budgets with none.

    @property
    def is_lapse(self) -> bool:
        return self.entry is not None and self.entry.revision == LAPSED

    def has_room(self, balances: Sequence[Balance]) -> bool:
        """Whether every limit is kept. There is one balance for each."""
        return all(map(Limit.is_kept, self.limits, balances))


class Outcome(NamedTuple):
    verdict: Literal["done", "refused", "overdue"]
    balances: list[Balance]  # One for each limit. With "overdue", there are none.


@dataclass(frozen=True, slots=True)
class Clearing:
    """What a reset or a forget takes out of each budget. Alert marks always go.

    Attributes:
        days: The days whose rows are deleted, each with the periods whose totals lose those rows.
            A row that has an hour also leaves the total of f"H{hour}". A total that is not stored
            is skipped. None deletes every row, total and credit, and the next three do not apply.
        hour: Only the rows of this hour, or None for all.
        credits: By period: the periods whose credits are taken off its own, down to 0 at least.
        periods: Those whose totals and credits then become 0. What is reserved always stays.
        forgets: Whether the label, the override, the receipts and any other trace go too.
    """

    days: Mapping[str, Sequence[str]] | None = None
    hour: int | None = None
    credits: Mapping[str, Sequence[str]] = field(default_factory=dict)
    periods: Sequence[str] = ()
    forgets: bool = False


class Keys(NamedTuple):
    """A range of budgets' keys, with both its ends."""

    first: str = ""
    last: str = "\x7f"  # It sorts after every character that a key can have.

    def has(self, key: str) -> bool:
        return self.first <= key <= self.last

    def after(self, key: str) -> "Keys":
        """The rest of the range. A space sorts before every character that a key can have."""
        return Keys(key + " ", self.last)


def below(budget: str) -> Keys:
    return Keys(f"{budget}/", f"{budget}/{Keys().last}")


def subtree(top: str) -> tuple[Keys, Keys]:
    """A budget, and then its descendants. Others' keys lie between the two: "a-b" before "a/b"."""
    return Keys(top, top), below(top)


class Selection(NamedTuple):
    """Which rows to sum, and by what besides their budget."""

    keys: Keys
    deepest: int  # The most ancestors that a budget may have.
    first_day: str
    last_day: str  # Inclusive.
    hour: int | None  # None is every hour.
    by: Collection[Grouping]

    def has_budget(self, key: str) -> bool:
        return self.keys.has(key) and key.count("/") <= self.deepest

    def has_time(self, day: str, hour: int) -> bool:
        return self.first_day <= day <= self.last_day and self.hour in (None, hour)


class Ranking(NamedTuple):
    """The direct children of a budget whose totals in a period are not all zeros."""

    dearest: list[tuple[str, Tally]]
    children: int  # How many there are in all.
    total: Tally  # Of them all.
    is_flat: bool  # Whether no budget further down has a total in the period.


class OpenHold(NamedTuple):
    """What one running call has reserved in one budget."""

    model: str
    step: str
    amount: int


class Row(NamedTuple):
    """What a budget spent, its descendants included. A field that was summed over is ""."""

    budget: str
    day: str
    model: str
    step: str
    tally: Tally

    def grouped(self, by: Collection[Grouping]) -> "Row":
        """This row without the fields that are not in `by`."""
        return Row(
            self.budget,
            self.day if "day" in by else "",
            self.model if "model" in by else "",
            self.step if "step" in by else "",
            self.tally,
        )


def is_near(key: str, top: str, depth: int | None) -> bool:
    """Whether `key` is `top` or at most `depth` levels below it. None allows any depth."""
    return is_within(key, top) and (depth is None or key.count("/") - top.count("/") <= depth)
