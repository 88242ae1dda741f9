"""Output that nobody saw is not cheap."""

import asyncio
import contextlib
import json
import os
import signal
from uuid import uuid4

import httpx2
import openai
import pytest

from executionkit_integrations import BudgetExceededError, CostTracker, CostWarning, Rates
from executionkit_integrations._tracker import writer
from executionkit_integrations.langchain import LangChainCostHandler
from tests.core.calls import metered, started
from tests.core.clients import (
    RATES,
    LangChain,
    LlamaIndex,
    billed,
    estimates_are_expected,
    frameworks,
)
from tests.loopback import Reply, langchain_models, llama_index_models
from tests.stores.helpers import forking, wait_until
from tests.wire.helpers import answering, openai_client

pytestmark = estimates_are_expected


def time_out(provider, framework, **options):
    with provider.hold(), pytest.raises(openai.APITimeoutError):
        framework(provider, timeout=0.2, **options).ask()


@frameworks
@pytest.mark.parametrize("watch", ["calls", "off"])
@pytest.mark.parametrize(
    ("stop", "limit", "booked"),
    [("at_limit", 4000, 4), ("next_call", 9000, 4.096), ("before_limit", 9000, 9)],
)
def test_a_timeout_is_booked_as_a_long_reply(provider, framework, watch, stop, limit, booked):
    with framework.Handler(**RATES, max_cost=100, stop=stop, watch=watch) as handler:
        time_out(provider, framework, max_tokens=limit)
    status = handler.tracker.status()
    assert (status.total_cost, status.estimated_part, status.reserved) == (booked, booked, 0)


@pytest.mark.parametrize(("stop", "most"), [("before_limit", 10), ("at_limit", 10 + 4)])
def test_the_bill_keeps_its_bound_when_long_replies_time_out(provider, stop, most):
    quick = LangChain(provider, max_tokens=4000)
    with pytest.raises(BudgetExceededError), LangChainCostHandler(**RATES, max_cost=10, stop=stop):  # noqa: PT012
        for _ in range(20):
            provider.script(*[Reply(output_tokens=20)] * 4, Reply(output_tokens=4000))
            for _ in range(4):
                quick.ask()
            with provider.hold(), contextlib.suppress(openai.APITimeoutError):
                LangChain(provider, max_tokens=4000, timeout=0.2).ask()
    assert 4 < billed(provider) <= most


@frameworks
@pytest.mark.parametrize(("stop", "booked"), [("at_limit", 0.256), ("before_limit", 2)])
async def test_a_cancelled_call_is_booked_at_its_limit_under_before_limit(
    provider, framework, stop, booked
):
    client = framework(provider, max_tokens=2000)
    with framework.Handler(**RATES, max_cost=100, stop=stop) as handler, provider.hold():
        call = asyncio.ensure_future(client.aask())
        await asyncio.to_thread(provider.wait_for_held, 1)
        call.cancel()
        await asyncio.wait([call])
    assert (handler.tracker.total_cost, handler.tracker.reserved) == (booked, 0)


@frameworks
def test_a_dropped_stream_is_booked_at_its_limit_under_before_limit(provider, framework):
    provider.reply = Reply(output_tokens=100)
    handler = framework.Handler(**RATES, max_cost=1, stop="before_limit")
    with handler, provider.hold(after_chunks=5):
        stream = framework(provider).stream()
        for _ in range(3):
            next(stream)
        stream.close()
    assert handler.tracker.estimated_part == 0.1


def test_a_stopped_workers_room_is_not_given_away(provider, shared_url, monkeypatch):
    monkeypatch.setattr(writer, "LEASE_SECONDS", 1.0)
    provider.script(Reply(output_tokens=900))
    tracker = CostTracker(max_cost=1, store=shared_url)
    handler = LangChainCostHandler(tracker, **RATES, stop="before_limit")
    client = LangChain(provider, max_tokens=1000, callbacks=[handler])
    worker = forking.Process(target=client.ask)
    with provider.hold():
        worker.start()
        provider.wait_for_held(1)
        os.kill(worker.pid, signal.SIGSTOP)
    try:
        wait_until(lambda: tracker.reserved == 0)
        assert tracker.estimated_part == 1
        with pytest.raises(BudgetExceededError):
            LangChain(provider, callbacks=[handler]).ask()
    finally:
        os.kill(worker.pid, signal.SIGCONT)
        worker.join()
    assert (tracker.total_cost, tracker.estimated_part) == (billed(provider), 0) == (0.9, 0)


QUEUED = {
    "id": "resp_1",
    "object": "response",
    "created_at": 1,
    "model": "gpt-4o",
    "status": "queued",
    "background": True,
    "output": [],
    "usage": None,
}


@pytest.mark.parametrize("watch", ["calls", "off"])
@pytest.mark.parametrize("stop", ["at_limit", "next_call", "before_limit"])
def test_background_jobs_are_booked_at_their_worst_case(provider, stop, watch):
    provider.replay(json.dumps(QUEUED), "application/json", output_tokens=1000)
    model = langchain_models.openai_responses(provider, max_tokens=1000)
    handler = LangChainCostHandler(**RATES, max_cost=3, stop=stop, watch=watch)
    with pytest.raises(BudgetExceededError), pytest.warns(CostWarning, match="background"), handler:  # noqa: PT012, PT031
        for _ in range(10):
            model.invoke("Hi", background=True)
    assert handler.tracker.estimated_part == billed(provider) == 3


@frameworks
def test_a_stream_of_japanese_with_no_usage_is_estimated_within_two_times(provider, framework):
    sentence = "今日は天気が良いので、友達と一緒に公園へ散歩に行きました。"
    text, tokens = sentence * 100, 2700  # By cl100k_base.
    pieces = (text[at : at + 7] for at in range(0, len(text), 7))
    events = [
        {"choices": [{"index": 0, "delta": {"role": "assistant", "content": each}}]}
        for each in pieces
    ]
    body = "".join(f"data: {json.dumps(event)}\n\n" for event in events) + "data: [DONE]\n\n"
    provider.replay(body, "text/event-stream")
    with framework.Handler(**RATES) as handler:
        list(framework(provider, max_tokens=8000).stream())
    assert tokens / 2 < handler.tracker.usage.output_tokens < tokens * 2


DENSE_PROMPT = "many words " * 2000  # The provider below counts far more tokens than is usual.
INPUT_ONLY = {"input_rate": 1e-5, "output_rate": 0}


@frameworks
@pytest.mark.parametrize("watch", ["calls", "off"])
def test_before_limit_holds_when_every_reply_to_a_long_prompt_is_lost(provider, framework, watch):
    provider.reply = Reply(input_tokens=15_000, drop=True)
    handler = framework.Handler(**INPUT_ONLY, max_cost=1, stop="before_limit", watch=watch)
    with pytest.raises(BudgetExceededError), handler:  # noqa: PT012
        for _ in range(30):
            with contextlib.suppress(openai.APIConnectionError):
                framework(provider).ask(DENSE_PROMPT)
    assert 0.5 < provider.cost(input=1e-5, output=0) <= handler.tracker.total_cost <= 1


def test_a_lapsed_reservation_keeps_room_for_its_input_under_before_limit():
    tracker = CostTracker(max_cost=1)
    call = started(metered(tracker, **INPUT_ONLY, stop="before_limit"), text=DENSE_PROMPT)
    reserved = tracker.reserved
    [route] = call.routes
    route.client.books.renew(route.root, [route.hold.id], -1)
    assert (tracker.reserved, tracker.estimated_part) == (0, reserved)
    call.release()


@frameworks
def test_a_lost_request_is_not_priced_at_the_cache_hit_that_it_gave_its_retry(provider, framework):
    counts = {"input_tokens": 5000, "output_tokens": 10}
    provider.script(Reply(**counts, drop=True), Reply(**counts, cache_read_tokens=5000))
    rates = {"input": 1e-5, "output": 0, "cache_read": 1e-6}
    with framework.Handler(rates=Rates(**rates)) as handler:
        framework(provider, max_retries=1).ask(DENSE_PROMPT)
    assert handler.tracker.total_cost == provider.cost(**rates) == 0.055


def test_a_timeout_is_booked_at_the_limit_that_was_sent(provider):
    class Limiting(httpx2.Client):
        def build_request(self, *args, **kwargs):
            request = super().build_request(*args, **kwargs)
            body = json.loads(request.content) | {"max_tokens": 50}
            return httpx2.Request("POST", request.url, json=body, extensions=request.extensions)

    with LangChainCostHandler(**RATES) as handler:
        time_out(provider, LangChain, max_tokens=None, http_client=Limiting())
    assert handler.tracker.total_cost == 0.05


def fetch(provider, job):
    """The loopback provider keeps no jobs, so the finished one comes from a mock."""
    answering(provider, job).responses.retrieve(job["id"])


def test_a_jobs_last_figures_give_their_warnings(provider):
    provider.replay(json.dumps(QUEUED), "application/json")
    with LangChainCostHandler(rates={"gpt-4o": Rates(input=0, output=0.001)}) as handler:
        langchain_models.openai_responses(provider, max_tokens=1000).invoke("Hi", background=True)
    usage = {"input_tokens": 10, "output_tokens": 20, "total_tokens": 30}
    done = QUEUED | {"status": "completed", "model": "o3", "usage": usage}
    with pytest.warns(CostWarning, match="'o3' did the work"):
        fetch(provider, done)
    assert handler.tracker.total_cost == 0.02


def job_in_langchain(provider):
    model = langchain_models.openai_responses(provider, max_tokens=9000)
    return model.stream("Hi", background=True)


def job_in_llama_index(provider):
    options = {"max_output_tokens": 9000, "additional_kwargs": {"background": True}}
    return llama_index_models.openai_responses(provider, **options).stream_complete("Hi")


def job_in_the_sdk(provider):
    options = {"max_output_tokens": 9000, "background": True, "stream": True}
    return openai_client(provider).responses.create(model="gpt-4o", input="Hi", **options)


@pytest.mark.filterwarnings("ignore::executionkit_integrations.CostWarning")
@pytest.mark.parametrize("stop", ["at_limit", "next_call", "never"])
@pytest.mark.parametrize(
    ("framework", "start"),
    [(LangChain, job_in_langchain), (LlamaIndex, job_in_llama_index), (LangChain, job_in_the_sdk)],
)
def test_a_streamed_job_that_is_dropped_is_booked_at_its_worst_case(
    provider, framework, start, stop
):
    job = {"id": f"resp_{uuid4().hex}", "background": True}
    provider.reply = Reply(output_tokens=100, fields=job)
    handler = framework.Handler(**RATES, max_cost=100, stop=stop)
    with handler, provider.hold(after_chunks=5):
        stream = start(provider)
        for _ in range(3):
            next(stream)
        stream.close()
    assert (handler.tracker.total_cost, handler.tracker.estimated_part) == (9, 9)
    fetch(
        provider,
        QUEUED | job | {"status": "completed", "usage": {"input_tokens": 9, "output_tokens": 100}},
    )
    assert (handler.tracker.total_cost, handler.tracker.estimated_part) == (0.1, 0)


def test_a_streamed_job_that_is_read_to_its_end_is_exact(provider):
    provider.reply = Reply(output_tokens=100, fields={"background": True})
    with LangChainCostHandler(**RATES) as handler:
        list(job_in_langchain(provider))
    assert (handler.tracker.total_cost, handler.tracker.estimated_part) == (0.1, 0)


def test_a_job_whose_acceptance_is_lost_is_booked_at_its_worst_case(provider):
    provider.reply = Reply(drop=True)
    model = langchain_models.openai_responses(provider, max_tokens=9000)
    with LangChainCostHandler(**RATES) as handler, pytest.raises(openai.APIConnectionError):
        model.invoke("Hi", background=True)
    assert handler.tracker.estimated_part == 9
