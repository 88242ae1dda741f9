"""Short ways to write in the books of a store, and to read them."""

from collections import defaultdict
from datetime import UTC, datetime

from executionkit_integrations._books.books import Books
from executionkit_integrations._values.periods import FIRST_DAY, LAST_DAY, slot_of
from executionkit_integrations._values.usage import Tally
from executionkit_integrations.stores._memory import MemoryStore
from executionkit_integrations.stores._open import open_store
from executionkit_integrations.stores._types import (
    OPEN,
    SETTLED,
    Charge,
    Details,
    Entry,
    Limit,
    Write,
)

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


def charge(budget, cost, *, slot=NOW, model="m", step="s", hourly=False, keep_days=400, **details):
    tally = cost if isinstance(cost, Tally) else Tally(cost, calls=1)
    tallies = dict.fromkeys(lineage(budget), tally)
    until = slot.hour + keep_days * DAY
    details = Details(**{"kind": "call", "id": "", "time": slot.hour, **details})
    return Charge(model, step, tallies, hourly, until, until, details)


def id_of(call, budget):
    """A test's names for its calls need be unique only in their tree."""
    return f"{root_of(budget)} {call}".encode().hex()


def hold_for(call, budget, amount, *, expected=1, slot=NOW, **details):
    """With `expected=None`, it has no estimate."""
    amounts = dict.fromkeys(lineage(budget), amount)
    hold = Entry(id_of(call, budget), root_of(budget), slot, amounts, OPEN)
    if expected is not None:
        estimate = charge(budget, Tally(expected, expected, calls=1), slot=slot, **details)
        hold.estimate = lambda: estimate
    return hold


def entry_for(call, budget, cost, *, hold=None, slot=NOW, **details):
    """A settled entry that may be corrected. A cost of None only releases."""
    booked = None if cost is None else charge(budget, cost, slot=slot, **details)
    amounts = hold.amounts if hold else {}
    entry_id, root = id_of(call, budget), root_of(budget)
    return Entry(entry_id, root, slot, amounts, SETTLED, booked, is_provisional=True)


_last_offered = {}  # By the store's identity and the id, so that `settle` can release a hold.


def reserve(books, call, budget, amount, *, most=None, lease=ALIVE, **details):
    """Whether the hold was taken. `most` is a ceiling on the root's all-time balance."""
    limits = [] if most is None else [Limit(root_of(budget), "all", most, 0)]
    hold = hold_for(call, budget, amount, **details)
    _last_offered[books.store.identity, hold.id] = hold
    return books.write(Write(hold.root, hold, limits, lease)).verdict == "done"


def renew(books, calls, lease, root="a"):
    books.renew(root, [id_of(call, root) for call in calls], lease)


def settle(books, call, budget, cost, *, labels=(), default_labels=(), **details):
    """What the budget has spent afterwards."""
    hold = _last_offered.get((books.store.identity, id_of(call, budget)))
    entry = entry_for(call, budget, cost, hold=hold, **details)
    limits = [Limit(budget, "all", None, None)]
    write = Write(entry.root, entry, limits, 0, dict(labels), dict(default_labels))
    return books.write(write).balances[0].spent


def settle_many(books, call, budgets, tally=None, **details):
    """One entry with a share in each of these budgets."""
    entry = entry_for(call, budgets[0], 0, **details)
    entry.charge.tallies = dict.fromkeys(budgets, tally or Tally(1, calls=1))
    books.rewrite([entry])


def expire(books, moment):
    while books.store.drop_expired(["a"], slot_at(moment).hour):
        pass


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
