"""Calls a second under one root.

Each caller reserves and settles one call after another, as its own user, for a few seconds.
"""

import multiprocessing
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from threading import Barrier

from benchmarks.core_calls import make_call
from executionkit_integrations import CostTracker

CAP = 10**6
CALLERS = {"1 thread": (1, 1), "16 threads": (1, 16), "4 processes of 16 threads": (4, 16)}


def measure(url: str, seconds: float) -> dict[str, str]:
    return {
        f"Calls a second from {callers}": f"{_calls_a_second(url, seconds, *counts):,.0f}"
        for callers, counts in CALLERS.items()
    }


def _calls_a_second(url: str, seconds: float, processes: int, threads: int) -> float:
    spawning = multiprocessing.get_context("spawn")
    with spawning.Manager() as manager, ProcessPoolExecutor(processes, spawning) as pool:
        start = manager.Barrier(processes)
        jobs = [pool.submit(_calls_of, url, seconds, n, threads, start) for n in range(processes)]
        return sum(job.result() for job in jobs) / seconds


def _calls_of(url: str, seconds: float, process: int, threads: int, start: Barrier) -> int:
    company = CostTracker(name="load", max_cost=CAP, store=url)
    make_call(company)
    start.wait(120)
    end = time.monotonic() + seconds

    def calls_of(thread: int) -> int:
        user, calls = company.child(f"{process}-{thread}", max_cost=CAP), 0
        while time.monotonic() < end:
            make_call(user)
            calls += 1
        return calls

    with ThreadPoolExecutor(threads) as pool:
        return sum(pool.map(calls_of, range(threads)))
