"""The page's charts. Shapes are SVG that stretches, and words are HTML that stays legible."""

from collections.abc import Mapping, Sequence
from itertools import accumulate

from .._report.table import rounded
from .budgets import Budget


def daily_bars(days: Sequence[str], costs: Mapping[str, int], cap: int | None) -> str:
    top = _round_up(max(cap or 0, *(costs.get(day, 0) for day in days)))
    bars = []
    for index, day in enumerate(days):
        if costs.get(day):
            height = max(costs[day] / top, 0.01)  # Something never looks like nothing.
            bars.append(
                f'<rect x="{index + 0.15}" width="0.7" y="{1 - height:.2%}" height="{height:.2%}">'
                f"<title>{day}: {rounded(costs[day])}</title></rect>"
            )
    return _chart(days, top, cap, "".join(bars))


def running_total(days: Sequence[str], costs: Mapping[str, int], today: str, budget: Budget) -> str:
    """The total at the end of each day so far, and a dashed line on to the projection."""
    past = [costs.get(day, 0) for day in days if day <= today]
    totals = list(accumulate(past, initial=sum(costs.values()) - sum(past)))
    projected = budget.projected
    top = _round_up(max(budget.cap or 0, projected or 0, *totals))
    points = [f"{index},{_y(total, top)}" for index, total in enumerate(totals)]
    line = " ".join(points)
    shapes = f'<polygon points="0,100 {line} {len(past)},100"/><polyline points="{line}"/>'
    if projected:
        end = f"{len(days)},{_y(projected, top)}"
        shapes += f'<polyline class="projected" points="{points[-1]} {end}"/>'
    return _chart(days, top, budget.cap, shapes)


def _chart(days: Sequence[str], top: int, cap: int | None, shapes: str) -> str:
    rules = [
        f'<span style="top:{_y(amount, top)}%">{rounded(amount).removesuffix(".00")}</span>'
        for amount in (top, top // 2)
    ]
    if cap is not None:
        rules.append(f'<span class="cap" style="top:{_y(cap, top)}%">cap {rounded(cap)}</span>')
    return (
        f'<div class="chart">{"".join(rules)}'
        f'<svg viewBox="0 0 {len(days)} 100" preserveAspectRatio="none">{shapes}</svg></div>'
        f'<p class="days"><span>{days[0]}</span><span>{days[-1]}</span></p>'
    )


def _y(amount: int, top: int) -> str:
    return f"{100 - 100 * amount / top:.2f}"


def _round_up(highest: int) -> int:
    """A round amount above the highest, for the top of a chart."""
    power: int = 10 ** (len(str(highest)) - 1) if highest else 10**12
    tops = (power * tenths // 10 for tenths in (12, 16, 20, 30, 40, 50, 60, 80, 100))
    return next(top for top in tops if top > highest)
