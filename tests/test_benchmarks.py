"""What the comparison in docs/benchmarks.md shows of our handlers, in its quick scenarios."""

from functools import partial

import pytest

from benchmarks.comparison import scenarios
from benchmarks.comparison.contenders import CONTENDERS
from benchmarks.comparison.outcome import play
from benchmarks.comparison.workload import CAP

pytestmark = pytest.mark.filterwarnings("ignore::executionkit_integrations.CostWarning")

OURS = {each.framework: each for each in CONTENDERS if each.name == "This package"}
EXACT = {
    "agent": scenarios.runaway_agent,
    "parallel": partial(scenarios.parallel_calls, seconds_each=0.02),
    "cached": scenarios.cached_calls,
    "retried": scenarios.retried_errors,
    "direct": scenarios.direct_calls,
    "gateway": scenarios.gateway,
    "rag": scenarios.rag,
}


@pytest.mark.parametrize("framework", ["LangChain", "LlamaIndex"])
@pytest.mark.parametrize("scenario", EXACT)
def test_the_cap_holds_and_the_total_is_the_bill(scenario, framework):
    outcome = play(EXACT[scenario], OURS[framework])
    assert CAP <= outcome.bill < CAP + outcome.dearest_call
    assert (outcome.reported, outcome.is_estimate) == (outcome.bill, False)


@pytest.mark.parametrize("framework", ["LangChain", "LlamaIndex"])
@pytest.mark.parametrize(
    "scenario",
    [
        scenarios.dropped_streams,
        scenarios.retried_lost_replies,
        scenarios.retries_inside_the_sdk,
        scenarios.streams_without_usage,
        scenarios.timeouts,
    ],
)
@pytest.mark.matrix
def test_the_cap_holds_on_a_close_estimate_where_no_usage_arrives(scenario, framework):
    outcome = play(scenario, OURS[framework])
    assert CAP <= outcome.bill < CAP + outcome.dearest_call
    assert outcome.is_estimate
    assert outcome.reported == pytest.approx(outcome.bill, rel=0.1)
