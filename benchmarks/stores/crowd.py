"""One root with many users, each of whom has made one call today.

A call among them
    Make a random user's budget, price, reserve and settle, against the same among 10 users. The
    two alternate, and the figure is the median of the rounds' ratios.

The 20 dearest
    `report(by="budget", depth=1, top=20)`, the best of three.
"""

import random
import statistics
import time
from functools import partial

from benchmarks.core_calls import make_call
from benchmarks.timing import repeated, wall_seconds
from executionkit_integrations import CostTracker
from executionkit_integrations._values.periods import calendar_for
from executionkit_integrations._values.usage import Tally
from executionkit_integrations.stores._open import open_store
from executionkit_integrations.stores._types import SETTLED, Charge, Entry, Label, Write

CAP, BATCH, ROUNDS, CALLS_A_ROUND = 10**6, 100, 11, 200


def measure(url: str, users: int) -> dict[str, str]:
    crowd, few = _filled(url, "crowd", users), _filled(url, "few", 10)
    report = partial(crowd.report, by="budget", depth=1, top=20)
    report_seconds = min(wall_seconds(report) for _ in range(3))
    ratio = statistics.median(
        _seconds_for_calls(crowd, users) / _seconds_for_calls(few, 10) for _ in range(ROUNDS)
    )
    return {
        f"A call among {users:,} users, against 10": f"{ratio:.2f}x",
        "A report of the 20 dearest of them": f"{report_seconds:.2f} s",
    }


def _filled(url: str, root: str, users: int) -> CostTracker:
    """It writes to the store in batches, which is quicker than making the calls."""
    slot, until, costs = calendar_for("UTC").now(), int(time.time()) + 86400, random.Random(1)
    label, writes = Label(CAP * 10**12, None, "UTC"), []
    for user in range(users):
        tally = Tally(costs.randrange(10**12), 0, 1000, 100, llm_calls=1, calls=1)
        tallies = dict.fromkeys([root, f"{root}/user-{user}"], tally)
        charge = Charge("gpt-4o", "", tallies, False, until, until)
        entry = Entry(f"{root}-{user}", root, slot, {}, SETTLED, charge)
        writes.append(Write(root, entry, labels=dict.fromkeys(tallies, label)))
    store = open_store(url, timeout=60)
    for start in range(0, users, BATCH):
        assert all(each.verdict == "done" for each in store.write(writes[start : start + BATCH]))
    return CostTracker(name=root, max_cost=CAP, store=url)


def _seconds_for_calls(company: CostTracker, users: int) -> float:
    def call() -> None:
        make_call(company.child(f"user-{random.randrange(users)}", max_cost=CAP))

    return wall_seconds(repeated(call, CALLS_A_ROUND))
