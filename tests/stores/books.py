"""Short ways to write in the books of a store, and to read them."""

from collections import defaultdict
from datetime import UTC, datetime

from executionkit_integrations._books.books import Books
from executionkit_integrations._values.periods import FIRST_DAY, LAST_DAY, slot_of
from executionkit_integrations._values.usage import Tally
from executionkit_integrations.stores._memory import MemoryStore
from executionkit_integrations.stores._open import open_store
from executionkit_integrations.stores._types import Charge, Hold, Limit

DAY = 86400
ALIVE, ENDED = 600.0, -1.0  # Leases. A negative one has ended as soon as it is given.
EVERY_FIELD = ("day", "model", "step")


def slot_at(moment):
    when = datetime.fromisoformat(moment).replace(tzinfo=UTC)
    return slot_of(when.date().isoformat(), int(when.timestamp()))


# In the past, as a store drops nothing that its own clock says is live.
NOW = slot_at("2025-03-12T09:00")


def books_at(url, timeout=30, access="create"):
    return Books(MemoryStore() if url is None else open_store(url, timeout=timeout, access=access))


def lineage(budget):
    names = budget.split("/")
    return ["/".join(names[:depth]) for depth in range(1, len(names) + 1)]


def root_of(budget):
    return budget.partition("/")[0]


def charge(budget, cost, *, slot=NOW, model="m", step="s", hourly=False, keep_days=400, labels=()):
    tally = cost if isinstance(cost, Tally) else Tally(cost, calls=1)
    tallies = dict.fromkeys(lineage(budget), tally)
    return Charge(slot, hourly, slot.hour + keep_days * DAY, model, step, tallies, dict(labels))


def hold_for(call, budget, amount, *, expected=1, **details):
    estimate = charge(budget, Tally(expected, expected, calls=1), **details)
    amounts = dict.fromkeys(lineage(budget), amount)
    return Hold(call, root_of(budget), estimate.slot, amounts, lambda: estimate)


def reserve(books, call, budget, amount, *, most=None, lease=ALIVE, **details):
    """Whether the hold was taken. `most` is a ceiling on the root's all-time balance."""
    limits = [] if most is None else [Limit(root_of(budget), "all", most, 0)]
    return books.reserve(hold_for(call, budget, amount, **details), limits, lease)[0]


def settle(books, call, budget, cost, *, hold=None, **details):
    """What the budget has spent afterwards. A cost of None only releases.

    Without `hold`, a call that has one takes further round trips to find it.
    """
    booked = None if cost is None else charge(budget, cost, **details)
    return books.settle(root_of(budget), call, hold, booked, [(budget, "all")])[0].spent


def read(books, budget, period="all"):
    return books.read(root_of(budget), [(budget, period)])[0]


def balance(books, budget, period="all"):
    found = read(books, budget, period)
    return found.spent, found.reserved


def rows(books, budget, first=FIRST_DAY, last=LAST_DAY, *, hour=None, by=EVERY_FIELD, depth=0):
    """Sorted, and with the parts of each group added up."""
    sums = defaultdict(Tally)
    for row in books.sums(root_of(budget), budget, first, last, hour=hour, by=by, depth=depth):
        group = row._replace(tally=None)
        sums[group] = sums[group].plus(row.tally)
    return sorted(group._replace(tally=tally) for group, tally in sums.items())
