"""The examples on a real model. It may or may not call a tool, so each cap is reached at once."""

from decimal import Decimal

import pytest

from tests.examples.programs import RATES, endpoint, run_example

from . import server

ONE_CALL = 1e-9  # Any call passes this cap.


@pytest.fixture
def run():
    arguments = [*endpoint(f"{server.url()}/v1", server.model_name()), "--max-tokens", 4]
    arguments += ["--cache-read-rate", RATES["input"]]

    def run(name, *more):
        result = run_example(name, *arguments, *more)
        usage = result.tracker.usage
        cost = usage.input_tokens * Decimal(str(RATES["input"]))
        cost += usage.output_tokens * Decimal(str(RATES["output"]))
        assert (result.tracker.total_cost, result.tracker.estimated_part) == (float(cost), 0)
        assert 0 < usage.output_tokens <= 4 * usage.llm_calls
        return result

    return run


@pytest.mark.parametrize("cap", [0.004, 1])
def test_the_quickstarts_agents_answer_within_their_cap(run, cap):
    result = run("quickstart.py", "--max-cost", cap)

    costs = [row["cost"] for row in result.tracker.report(by="budget").to_dicts()]
    assert len(costs) == 2
    assert all(0 < cost <= cap for cost in costs)
    assert ("max_cost" in result.stdout, result.stderr) == (False, "")


def test_the_fan_out_passes_its_cap_by_less_than_one_call(run):
    result = run("parallel_fan_out.py", "--max-cost", 0.00015)

    dearest = max(
        reply.usage_metadata["input_tokens"] * RATES["input"] + 4 * RATES["output"]
        for reply in filter(None, result.replies)
    )
    assert 0.00015 <= result.tracker.total_cost < 0.00015 + dearest


def test_the_agent_pauses_and_resumes(run):
    # Four tokens are too few for a tool call, so only a cap of 0 is sure to pause it.
    result = run("pause_and_resume.py", "--max-cost", 0, "--extra-cost", ONE_CALL)

    assert result.stdout.startswith("Paused: ")
    assert "\nAnswer: " in result.stdout
    assert result.tracker.usage.llm_calls == 1


def test_the_agent_switches_models(run):
    # A call costs about 0.0001. The server has one model, and its replies name it whichever
    # was asked for.
    cheap = ["--cheap-model", "small", "--cheap-input-rate", 0, "--cheap-output-rate", 0]
    result = run("cheaper_model.py", "--max-cost", 0.00013, *cheap)

    assert "The call to 'small' was not sent" in result.stdout


def test_the_bar_fills(run):
    result = run("progress_bar.py", "--max-cost", ONE_CALL)

    assert "budget: 100%" in result.stderr
    assert "1 answered, 99 refused" in result.stdout


def test_the_metrics_hold_the_tokens(run):
    result = run("opentelemetry_metrics.py", "--max-cost", ONE_CALL)

    assert f'"sum": {result.tracker.usage.input_tokens},' in result.stdout
