"""An entry of the journal, as users see it."""

from datetime import UTC, datetime

from .._values.money import to_decimal
from .._values.names import is_within, path_of
from .._values.records import CallRecord
from .._values.usage import Tally
from ..stores._types import Details, Entry


def record_of(entry: Entry, budget: str) -> CallRecord:
    """What an entry of the journal cost in the budget of this key."""
    charge, details = entry.charge, entry.details
    if not (charge and details):
        raise ValueError("Only an entry with details is in a journal.")
    named = details.budget
    if named in entry.tallies and named and not is_within(named, budget):
        # Two handlers led the call into two branches of the tree, and this is the other one.
        named = max((key for key in entry.tallies if is_within(key, budget)), key=len)
    return call_record(charge.model, charge.step, details, entry.tallies[budget], named)


def call_record(
    model: str, step: str, details: Details, tally: Tally, named: str | None = None
) -> CallRecord:
    """`named` is the key of the call's innermost named budget."""
    return CallRecord(
        model=model,
        rate_key=details.rate_key,
        step=step,
        tags=tuple(details.tags),
        usage=tally.usage,
        cost=to_decimal(tally.cost),
        estimated=tally.estimated > 0 or any(reply.doubt for reply in details.replies),
        id=details.id,
        time=datetime.fromtimestamp(details.time, UTC),
        budget=named and path_of(named),
        run_id=details.run_id,
        response_id=(details.replies[-1].id or None) if details.replies else None,
        labels=dict(details.labels),
        after=tuple(details.after),
    )
