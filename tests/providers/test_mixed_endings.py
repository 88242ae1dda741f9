"""Any mix of calls and endings, in both frameworks, on one tracker."""

import asyncio
import gc
from contextlib import suppress
from contextvars import copy_context
from decimal import Decimal

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from executionkit_integrations import CostTracker, Rates
from tests.loopback import Provider, Reply
from tests.providers.drivers import LangChain, LlamaIndex, run

RATES = {
    LangChain: {"input": 3e-6, "output": 15e-6, "cache_read": 3e-7},
    LlamaIndex: {"input": 1e-6, "output": 7e-6, "cache_read": 5e-7},
}
APIS = {LangChain: ("openai_chat", "openai_responses", "anthropic"), LlamaIndex: ("openai_chat",)}
EXACT = ("reply", "stream", "async reply", "async stream", "usage on every chunk")
ESTIMATED = ("no usage", "connection lost", "closed half way", "cancelled")
FREE = ("rejected", "never read")

calls = st.tuples(
    st.sampled_from([(framework, api) for framework, apis in APIS.items() for api in apis]),
    st.sampled_from(EXACT + ESTIMATED + FREE),
    st.integers(1, 200_000),
    st.integers(10, 40),
    st.floats(0, 0.99),
)


@pytest.fixture(scope="module")
def server():
    with Provider() as provider:
        yield provider


@pytest.fixture(scope="module")
def runner():
    with asyncio.Runner() as runner:
        yield runner


@pytest.fixture(scope="module")
def models(server):
    return {
        (framework, api): getattr(framework.models, api)(
            server, **({"stream_usage": True} if framework is LangChain else {})
        )
        for framework, apis in APIS.items()
        for api in apis
    }


def make_call(framework, model, ending, provider, runner, counts):
    async def read_stream():
        return [chunk async for chunk in await framework.astream(model)]

    async def cancel():
        with provider.hold():
            task = asyncio.create_task(framework.acall(model))
            await asyncio.to_thread(provider.wait_for_held, 1)
            task.cancel()
            with suppress(asyncio.CancelledError):
                await task

    usage = {"no usage": "never", "usage on every chunk": "every_chunk"}.get(ending, "once")
    status = 429 if ending == "rejected" else None
    provider.reply = Reply(usage=usage, status=status, drop=ending == "connection lost", **counts)
    if ending in ("rejected", "connection lost"):
        with pytest.raises(Exception):  # noqa: B017, PT011 (each client has its own type)
            run(framework, model, streamed=ending == "connection lost")
    elif ending == "closed half way":
        with provider.hold(after_chunks=5):
            stream = framework.stream(model)
            next(stream), next(stream), next(stream)
            stream.close()
    elif ending == "never read":
        framework.stream(model)
    elif ending == "cancelled":
        runner.run(cancel(), context=copy_context())
    elif ending.startswith("async"):
        call = read_stream() if "stream" in ending else framework.acall(model)
        runner.run(call, context=copy_context())
    else:
        run(framework, model, streamed=ending in ("stream", "usage on every chunk"))


@pytest.mark.filterwarnings("ignore::executionkit_integrations.CostWarning")
@settings(max_examples=15)
@given(st.lists(calls, min_size=1, max_size=8))
def test_the_exact_part_equals_the_bill_and_nothing_billed_is_zero(server, runner, models, calls):
    tracker = CostTracker(max_cost=1000)
    records = []
    tracker.subscribe(records.append)
    exact_bill = Decimal(0)
    for (framework, api), ending, input_tokens, output_tokens, cached in calls:
        if ending == "no usage" and api == "anthropic":
            continue  # Its client rejects such a reply.
        server.bill.clear()
        records.clear()
        counts = {"input_tokens": input_tokens, "output_tokens": output_tokens}
        counts["cache_read_tokens"] = int(input_tokens * cached)
        with framework.handler(tracker, rates=Rates(**RATES[framework])):
            make_call(framework, models[framework, api], ending, server, runner, counts)
        gc.collect(0)
        server.wait_idle()

        assert len(records) == len(server.bill) == (ending not in FREE)
        assert all(r.cost > 0 and r.estimated == (ending in ESTIMATED) for r in records)
        if ending in EXACT:
            exact_bill += Decimal(str(server.bill.cost(**RATES[framework])))

    status = tracker.status()
    assert Decimal(str(status.total_cost)) - Decimal(str(status.estimated_part)) == exact_bill
    assert status.reserved == 0
