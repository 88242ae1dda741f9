"""Times two pieces of work in turns, so that both meet the same machine."""

import statistics
import time
from collections.abc import Callable

Result = tuple[str, str, str, bool]  # The work, its target, what was measured, and if it was met.
Work = Callable[[], object]


def cpu_seconds(work: Work) -> float:
    began = time.process_time()
    work()
    return time.process_time() - began


def wall_seconds(work: Work) -> float:
    began = time.perf_counter()
    work()
    return time.perf_counter() - began


def repeated(work: Work, times: int) -> Work:
    def run() -> None:
        for _ in range(times):
            work()

    return run


def compare(
    name: str, target: float, ours: Work, theirs: Work, calls: int, clock=cpu_seconds, turns=101
) -> Result:
    """Each piece of work makes `calls` calls. The ratio is the median of the rounds' ratios."""
    ours(), theirs()
    rounds = []
    for turn in range(turns):
        order = (ours, theirs) if turn % 2 else (theirs, ours)
        seconds = {work: clock(work) for work in order}
        rounds.append((seconds[ours], seconds[theirs]))
    ratio = statistics.median(mine / other for mine, other in rounds)
    mine, other = (statistics.median(side) / calls * 1e6 for side in zip(*rounds, strict=True))
    result = f"{ratio:.2f}x ({mine:,.0f} µs against {other:,.0f} µs)"
    return name, f"at most {target:.2f}x", result, round(ratio, 2) <= target
