"""What the SQL store asks of a database."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Protocol

from ..._values.names import storable
from .._format import LIMB, encode_entry, join
from .._types import Balance, Entry, Outcome, Write
from .statements import Statements

Rows = list[tuple[Any, ...]]


class Statement(NamedTuple):
    sql: str  # From `Statements`.
    parameters: Mapping[str, Any]


class Database(Protocol):
    """Runs statements. Each method raises StoreUnavailableError if it cannot."""

    identity: str
    target: str
    sql: Statements

    def write(self, writes: Sequence[Write]) -> list[Outcome]:
        """`Store.write`, in one transaction."""

    def change(self, root: str | None, *statements: Statement, is_durable: bool = False) -> Rows:
        """One transaction, serial with the tree's writes. Gives the last statement's rows."""

    def query(self, *queries: Statement, is_listing: bool = False) -> list[Rows]:
        """Each query's rows, all from one moment. A listing may be slow, and holds up nobody."""

    def has_journal(self) -> bool:
        """Format 1 has none."""

    def encode_name(self, name: str) -> str:
        """Any text, such as a model's or a step's name, in the form that a row has it."""

    def decode_name(self, stored: str) -> str: ...

    def close(self) -> None: ...


class Listing(NamedTuple):
    """The columns that put an entry in the journal."""

    time: int
    run_id: str | None
    record: str | None


def listing_of(entry: Entry) -> Listing:
    details = entry.details
    if details is None:
        return Listing(0, None, None)
    run_id = None if details.run_id is None else indexed_run_id(details.run_id)
    return Listing(microseconds(details.time), run_id, encode_entry(entry))


def microseconds(seconds: float) -> int:
    return round(seconds * 1e6)


def indexed_run_id(run_id: str) -> str:
    return storable(str(run_id)[:64])


def balance_of(row: Sequence[Any]) -> Balance:
    """From the columns of `Statements.balance`."""
    *tally, reserved_high, reserved_low, credits_high, credits_low, cap_high, cap_low = row
    return Balance(
        tally=join(tally),
        reserved=reserved_high * LIMB + reserved_low,
        override=None if cap_high is None else cap_high * LIMB + cap_low,
        credits=credits_high * LIMB + credits_low,
    )
