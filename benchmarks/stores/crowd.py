"""One root with many users, each of whom has a row on each of 30 days.

A call among them
    Make a random user's budget, price, reserve and settle, against the same among 10 users.

The 20 dearest
    `report(by="budget", depth=1, top=20)` in a new process: its time and that process's peak
    memory. The release, which has no `top`, reports every user from the same data. It has no
    Postgres store, so there its time on SQLite stands in.

The longest that a call is held up
    A thread makes calls under the same root while its process runs that report, then resets the
    week, then forgets the root.
"""

import random
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import date, timedelta
from pathlib import Path

from benchmarks.core_calls import make_call
from benchmarks.timing import Result, Work, compare, repeated, wall_seconds
from executionkit_integrations import CostTracker
from executionkit_integrations._books import postings
from executionkit_integrations._values.periods import calendar_for
from executionkit_integrations._values.usage import Tally
from executionkit_integrations.stores._changes import AddToRows, AddToTotals, Change, SetLabel
from executionkit_integrations.stores._open import open_store
from executionkit_integrations.stores._types import Label
from tests.release.conftest import ROOT, _export_release

DAYS, USERS_AT_ONCE, CALLS_PER_ROUND = 30, 200, 300
CAP = 10**6
MEMORY_TARGET_MB, TIME_TARGET, HOLD_UP_TARGET = 200, 1 / 6, 1.0

# Prints its seconds and its peak memory in kB. `ru_maxrss` would start from the parent's.
_REPORT = """
import re, sys, time
from executionkit_integrations import CostTracker
began = time.perf_counter()
str(CostTracker(name="crowd", store=sys.argv[1]).report(by="budget", {options}))
print(time.perf_counter() - began)
print(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
"""


def measure(urls: dict[str, str], users: int, folder: Path) -> list[Result]:
    release = folder / "release"
    release.mkdir()
    _export_release(release)
    results, released_seconds = [], {}
    for store, url in urls.items():
        _fill(url, "few", 10)
        _fill(url, "crowd", users)
        if store != "Postgres":
            released_seconds[store], _ = _report_in(release, url, "")
        baseline = released_seconds.get(store, released_seconds["SQLite"])
        results += [
            _dearest(store, url, users, baseline),
            _call_among_many(store, url, users),
            _hold_ups(store, url),
        ]
    return results


def _fill(url: str, root: str, users: int) -> None:
    """Straight into the store, as millions of calls would take an hour."""
    store, now = open_store(url, timeout=120), calendar_for("UTC").now()
    days = [str(date.fromisoformat(now.day) - timedelta(ago)) for ago in range(DAYS)]
    limits = {"keep_until": now.hour + 400 * 86400, "max_steps": postings.MAX_STEPS_PER_DAY}
    label = Label(CAP * 10**12, None, "UTC")
    for first in range(0, users, USERS_AT_ONCE):
        numbers = range(first, min(first + USERS_AT_ONCE, users))
        daily = {f"{root}/{n}": Tally(random.randrange(10**9), calls=1) for n in numbers}
        daily[root] = Tally(*map(sum, zip(*daily.values(), strict=True)))
        changes: list[Change] = [
            AddToRows(day, 0, "gpt-4o", "", daily, other_step=postings.OTHER_STEPS, **limits)
            for day in days
        ]
        for key, tally in daily.items():
            all_time = Tally(*(DAYS * count for count in tally))
            changes += [AddToTotals(key, {"all": None}, all_time), SetLabel(key, label)]
        store.apply(root, [], changes)


def _dearest(store: str, url: str, users: int, released_seconds: float) -> Result:
    seconds, megabytes = _report_in(ROOT, url, "depth=1, top=20")
    ratio = seconds / released_seconds
    return (
        f"The 20 dearest of {users:,} users over {DAYS} days on {store}, against the release",
        f"under {MEMORY_TARGET_MB} MB; at most {TIME_TARGET:.2f}x",
        f"{megabytes:.0f} MB; {ratio:.2f}x ({seconds:.1f} s against {released_seconds:.1f} s)",
        megabytes < MEMORY_TARGET_MB and ratio <= TIME_TARGET,
    )


def _report_in(checkout: Path, url: str, options: str) -> tuple[float, float]:
    """The seconds and megabytes that the package in this folder takes."""
    command = [sys.executable, "-c", _REPORT.format(options=options), url]
    printed = subprocess.run(command, cwd=checkout, check=True, stdout=subprocess.PIPE).stdout
    seconds, kilobytes = printed.split()
    return float(seconds), int(kilobytes) / 1000


def _call_among_many(store: str, url: str, users: int) -> Result:
    def calls_among(root: str, count: int) -> Work:
        company = CostTracker(name=root, max_cost=CAP, store=url)
        return repeated(
            lambda: make_call(company.child(str(random.randrange(count)), max_cost=CAP)),
            CALLS_PER_ROUND,
        )

    many, few = calls_among("crowd", users), calls_among("few", 10)
    name = f"A call on {store} among {users:,} users, against 10"
    return compare(name, 1.25, many, few, CALLS_PER_ROUND, wall_seconds, turns=7)


def _hold_ups(store: str, url: str) -> Result:
    company = CostTracker(name="crowd", max_cost=CAP, per="week", store=url)
    all_time = CostTracker(name="crowd", store=url)
    commands = (
        lambda: all_time.report(by="budget", depth=1, top=20),
        company.reset,
        company.forget,
    )
    longest = [_longest_call_during(command, company.child("caller")) for command in commands]
    return (
        f"The longest that a report, a reset and a forget of those hold up a call on {store}",
        f"at most {HOLD_UP_TARGET:g} s",
        ", ".join(f"{seconds:.2f} s" for seconds in longest),
        max(longest) <= HOLD_UP_TARGET,
    )


def _longest_call_during(command: Work, user: CostTracker) -> float:
    is_done = threading.Event()

    def keep_calling() -> float:
        longest = wall_seconds(lambda: make_call(user))
        while not is_done.is_set():
            time.sleep(0.01)
            longest = max(longest, wall_seconds(lambda: make_call(user)))
        return longest

    with ThreadPoolExecutor(1) as pool:
        caller = pool.submit(keep_calling)
        try:
            command()
        finally:
            is_done.set()
        return caller.result()
