"""Plays every scenario with every contender, for the docs' table and chart."""

from pathlib import Path

from benchmarks.markdown import table

from . import chart
from .contenders import CONTENDERS
from .outcome import Outcome, play
from .scenarios import SCENARIOS, be_quiet

CHART = Path(__file__).parents[2] / "docs" / "comparison.svg"


def publish() -> str:
    """Writes the chart, and returns the table."""
    be_quiet()
    outcomes = {
        name: [play(scenario, contender) for contender in CONTENDERS]
        for name, scenario in SCENARIOS.items()
    }
    CHART.write_text(chart.draw(CONTENDERS, outcomes), encoding="utf-8")
    names = [
        f"{each.name}, {each.framework}" if " " in each.name else f"`{each.name}`"
        for each in CONTENDERS
    ]
    rows = [(name, *map(_cell, row)) for name, row in outcomes.items()]
    return table(["Bill / reported, in cents", *names], rows)


def _cell(outcome: Outcome) -> str:
    verdicts = (outcome.held_the_cap, outcome.is_near_the_bill)
    figures = zip(outcome.in_cents, verdicts, strict=True)
    return " / ".join(figure if is_good else f"**{figure}**" for figure, is_good in figures)
