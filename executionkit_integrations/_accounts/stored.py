"""A budget's stored calls, and what of its spend the journal no longer reaches."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from .._report.spend import Spend, StoredCall
from .._values.usage import Tally


class Unreached(NamedTuple):
    day: str  # In the budget's time zone.
    model: str
    tally: Tally


def account_for(spend: Spend, calls: Iterable[StoredCall]) -> Iterator[StoredCall | Unreached]:
    """These calls, and then the spend that none of them accounts for."""
    # The sums are read first, so that a call that settles meanwhile is not missed in them.
    left: defaultdict[tuple[str, str], Tally] = defaultdict(Tally)
    for row in spend.sums(["day", "model"]):
        left[row.day, row.model] = left[row.day, row.model].plus(row.tally)
    for call in calls:
        key = call.entry.slot.day, call.charge.model
        left[key] = left[key].minus(call.tally)
        yield call
    yield from (Unreached(*key, tally) for key, tally in left.items() if tally.calls > 0)


def is_only_charges(model: str, tally: Tally) -> bool:
    """A model that gives no name shares the charges' row."""
    return not (model or tally.llm_calls or tally.embedding_tokens)
