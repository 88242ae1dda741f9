"""The examples through the real clients, against the loopback provider's own bill."""

import json
import re
import runpy
import sys

import httpx
import pytest
from fastapi.testclient import TestClient
from openai import OpenAI

from executionkit_integrations import CostTracker, CostWarning, Rates
from executionkit_integrations.langchain import LangChainCostHandler
from tests.loopback import Reply, ToolCall, runaway

from .programs import EXAMPLES, RATES, endpoint, run_example

TOKENS = {"input_tokens": 150, "output_tokens": 100}  # At RATES, a call costs 0.001.


@pytest.fixture
def run(provider, monkeypatch):
    monkeypatch.delenv("OPENAI_API_KEY", raising=False)
    provider.reply = Reply(**TOKENS)
    return lambda name, *arguments: run_example(name, *endpoint(provider.openai_url), *arguments)


def assert_exact(tracker, cost):
    assert (tracker.total_cost, tracker.estimated_part, tracker.reserved) == (cost, 0, 0)


def test_the_quickstarts_runaway_agents_answer_and_count_the_bill(run, provider):
    provider.reply = runaway(text="Not built yet.", **TOKENS)
    result = run("quickstart.py", "--max-cost", 0.04)

    assert all(row["cost"] <= 0.04 for row in result.tracker.report(by="budget").to_dicts())
    assert_exact(result.tracker, provider.cost(**RATES))
    assert result.stdout.count(": Not built yet.") == 2 < len(provider.bill)
    assert (result.stderr, "scripted" in result.stdout) == ("", False)


def test_the_llama_index_service_answers_within_each_users_allowance(
    provider, monkeypatch, sqlite_url
):
    provider.reply = runaway(text="It has left.", input_tokens=800, output_tokens=100)
    settings = {"BASE_URL": provider.openai_url, "MODEL": "gpt-4o", "STORE": sqlite_url}
    settings |= {"INPUT_RATE": "1e-4", "OUTPUT_RATE": "1e-5", "DAILY_CAP": "3"}
    for name, value in settings.items():
        monkeypatch.setenv(name, value)
    service = runpy.run_path(str(EXAMPLES / "llama_index_service.py"))

    def ask(user):
        return client.post("/ask", headers={"X-User": user}, json={"question": "Where?"}).json()

    with TestClient(service["app"]) as client:
        assert ask("ann") == {"answer": "It has left.", "was_cut_short": True}
        service["company"].child("bob").override_cap(0)
        assert ask("bob")["answer"] == "You have used today's allowance."
        remaining = client.get("/allowance", headers={"X-User": "ann"}).json()["remaining"]
    service["company"].close()
    assert len(provider.bill) > 2
    assert 3 - remaining == pytest.approx(provider.cost(input=1e-4, output=1e-5))


def test_both_models_take_the_key_and_the_output_limit(run, provider, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "sk-example")
    result = run("quickstart.py", "--max-tokens", 123, "--max-cost", 1)

    assert [request.limit for request in provider.requests] == [123, 123]
    assert result.chat_model(result.options).root_client.api_key == "sk-example"
    assert result.llm(result.options).api_key == "sk-example"


@pytest.mark.parametrize(
    ("module", "package"),
    [
        ("langchain_openai", "langchain-openai"),
        ("llama_index.llms.openai_like", "llama-index-llms-openai-like"),
    ],
)
def test_a_missing_client_is_named_before_any_call(run, provider, monkeypatch, module, package):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(SystemExit, match=f"pip install {package}$"):
        run("quickstart.py")
    assert provider.requests == []


def test_the_fan_out_returns_every_reply_that_it_paid_for(run, provider):
    result = run("parallel_fan_out.py", "--max-cost", 0.0095)

    assert len(provider.bill) == 10
    assert "10 answered, 54 refused" in result.stdout
    assert_exact(result.tracker, provider.cost(**RATES))
    assert result.stderr == ""


def test_the_resumed_agent_pays_for_no_call_twice(run, provider):
    provider.script(*[Reply(tool_calls=[ToolCall()], **TOKENS)] * 6, Reply("Built.", **TOKENS))
    result = run("pause_and_resume.py", "--max-cost", 0.0025)

    assert re.search(r"Paused: .*spent 0\.003 .*\nResuming .*\nAnswer: Built\.", result.stdout)
    assert [len(request["messages"]) for request in provider.requests] == [1, 3, 5, 7, 9, 11, 13]
    assert_exact(result.tracker, provider.cost(**RATES))
    assert result.stderr == ""


def test_a_runaway_agent_pauses_again_at_the_raised_cap(run, provider):
    provider.reply = runaway(**TOKENS)
    result = run("pause_and_resume.py", "--max-cost", 0.001, "--extra-cost", 0.003)

    assert "Paused again" in result.stdout
    assert_exact(result.tracker, provider.cost(**RATES))
    assert len(provider.bill) == 4


def test_the_cheaper_model_takes_over_at_its_own_rates(run, provider):
    cheap = ["--cheap-model", "small", "--cheap-input-rate", 2e-7, "--cheap-output-rate", 7e-7]
    result = run("cheaper_model.py", *cheap)

    assert [call.model for call in provider.bill] == ["any-model"] * 8 + ["small"] * 4
    assert {row["model"]: float(row["cost"]) for row in result.tracker.report().to_dicts()} == {
        "any-model": provider.bill.where(model="any-model").cost(**RATES),
        "small": provider.bill.where(model="small").cost(input=2e-7, output=7e-7),
    }
    assert result.stderr == ""


def test_the_bar_shows_the_bill(run, provider):
    result = run("progress_bar.py", "--max-cost", 0.25)

    assert_exact(result.tracker, provider.cost(**RATES))
    assert re.match(r"budget:  40%\|.*\| 0\.1 of 0\.25 ", result.stderr.split("\r")[-1])
    assert "100 answered, 0 refused" in result.stdout


def test_the_batch_does_not_take_a_failure_for_a_refusal(run, provider):
    provider.script(Reply(status=400))
    with pytest.raises(Exception, match="400"):
        run("progress_bar.py", "--max-cost", 0.002)


def test_the_metrics_hold_the_bill_under_the_conventions_names(run, provider):
    from opentelemetry.semconv._incubating.attributes import gen_ai_attributes as names
    from opentelemetry.semconv._incubating.metrics.gen_ai_metrics import GEN_AI_CLIENT_TOKEN_USAGE

    result = run("opentelemetry_metrics.py")

    exported, _ = json.JSONDecoder().raw_decode(result.stdout)
    cost, tokens = exported["resource_metrics"][0]["scope_metrics"][0]["metrics"]
    assert (tokens["name"], tokens["unit"]) == (GEN_AI_CLIENT_TOKEN_USAGE, "{token}")
    call = {
        names.GEN_AI_OPERATION_NAME: names.GenAiOperationNameValues.CHAT.value,
        names.GEN_AI_PROVIDER_NAME: names.GenAiProviderNameValues.OPENAI.value,
        names.GEN_AI_RESPONSE_MODEL: "any-model",
    }
    assert [(p["attributes"], p["count"], p["sum"]) for p in tokens["data"]["data_points"]] == [
        (call | {names.GEN_AI_TOKEN_TYPE: "input"}, 3, provider.bill.input_tokens),
        (call | {names.GEN_AI_TOKEN_TYPE: "output"}, 3, provider.bill.output_tokens),
    ]
    [point] = cost["data"]["data_points"]
    # The SDK sums floats.
    assert round(point["value"], 12) == provider.cost(**RATES)
    assert result.stderr == ""


@pytest.fixture
def corrections(provider, monkeypatch):
    """Once an example subscribes, a job in its budget is booked high, then corrected to 0.001."""
    job = {"id": "resp_1", "object": "response", "model": "any-model", "background": True}
    queued = json.dumps(job | {"status": "queued"}).encode()
    finished = job | {"status": "completed", "usage": TOKENS | {"total_tokens": 250}}
    # The loopback provider keeps no jobs, so the finished one comes from a mock.
    jobs = httpx.Client(transport=httpx.MockTransport(lambda _: httpx.Response(200, json=finished)))
    client = OpenAI(base_url=provider.openai_url, api_key="loopback")
    subscribe, records = CostTracker.subscribe, []

    def subscribe_and_run_a_job(tracker, callback):
        subscribe(tracker, callback)
        unsubscribe = subscribe(tracker, records.append)
        provider.script(Reply(raw=(queued, "application/json"), input_tokens=0, output_tokens=0))
        handler = LangChainCostHandler(tracker, rates=Rates(**RATES), stop="never")
        with pytest.warns(CostWarning, match="background"), handler:
            client.responses.create(
                model="any-model", input="Hi", background=True, max_output_tokens=100_000
            )
        client.with_options(http_client=jobs).responses.retrieve("resp_1")
        unsubscribe()

    monkeypatch.setattr(CostTracker, "subscribe", subscribe_and_run_a_job)
    return records


def test_the_bar_comes_back_from_an_estimate_that_passed_the_cap(run, corrections):
    result = run("progress_bar.py", "--max-cost", 0.25)

    estimate, correction = corrections
    assert estimate.cost > 0.25 > 0 > correction.cost
    assert estimate.response_id == correction.response_id == "resp_1"
    assert estimate.time == correction.time
    assert estimate.id != correction.id
    assert result.tracker.total_cost == 0.101
    assert re.match(r"budget:  40%\|.*\| 0\.101 of 0\.25 ", result.stderr.split("\r")[-1])


def test_the_cost_metric_takes_a_correction(run, corrections):
    result = run("opentelemetry_metrics.py")

    exported, _ = json.JSONDecoder().raw_decode(result.stdout)
    metrics = exported["resource_metrics"][0]["scope_metrics"][0]["metrics"]
    points = {metric["name"]: metric["data"]["data_points"] for metric in metrics}
    assert corrections[-1].cost < 0
    assert [round(point["value"], 12) for point in points["app.llm.cost"]] == [0.004]
    assert [point["sum"] for point in points["gen_ai.client.token.usage"]] == [450, 300]
    assert result.stderr == ""
