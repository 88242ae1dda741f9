"""Calls that wait keep the cap, and leave the process's threads to others."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import anyio
import pytest

from executionkit_integrations import BudgetExceededError, CostTracker
from tests.core.calls import waiters
from tests.core.clients import RATES, LangChain, billed, frameworks
from tests.langchain.helpers import auntil
from tests.loopback import Reply, langchain_models


@frameworks
@pytest.mark.parametrize("in_thread", [asyncio.to_thread, anyio.to_thread.run_sync])
async def test_one_users_waiting_calls_do_not_use_up_the_pool(provider, framework, in_thread):
    asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(2))
    limiter = anyio.to_thread.current_default_thread_limiter()
    limiter.total_tokens = 2
    provider.reply = Reply(output_tokens=10)
    client, ann = framework(provider), framework.Handler(**RATES, max_cost=0.1, stop="next_call")

    def ask():
        with suppress(BudgetExceededError), ann:
            client.ask()

    with provider.hold():
        requests = [asyncio.create_task(in_thread(ask)) for _ in range(12)]
        await auntil(lambda: waiters(ann) == 11)
        assert await asyncio.wait_for(in_thread(str, "Bob's work"), 30) == "Bob's work"
    await asyncio.gather(*requests)
    assert ann.tracker.total_cost == billed(provider) == 0.1
    assert limiter.total_tokens == 2


async def test_a_users_own_pool_keeps_its_size(provider):
    client, handler = LangChain(provider), LangChain.Handler(**RATES, max_cost=0.1)
    loop, threads = asyncio.get_running_loop(), set()

    def ask():
        threads.add(threading.get_ident())
        client.ask()

    with handler, ThreadPoolExecutor(1) as pool:
        with provider.hold():
            first = asyncio.create_task(client.aask())
            await auntil(lambda: provider.requests)
            rest = [loop.run_in_executor(pool, ask) for _ in range(3)]
            await auntil(lambda: waiters(handler))
        await asyncio.gather(first, *rest)
    assert len(threads) == 1


@frameworks
async def test_sync_streams_that_are_read_from_pool_threads_wait(provider, framework):
    client, tracker = framework(provider, max_tokens=40), CostTracker(max_cost=0.2)
    handler = framework.Handler(tracker, **RATES, stop="next_call")
    provider.reply = Reply(output_tokens=1)  # Replies so far were short, and so seem cheap.
    with handler:
        client.ask()
    provider.reply = Reply(output_tokens=40, chunk_delay=0.002)

    def chunks():
        with handler:
            stream = client.model.stream if framework is LangChain else client.model.stream_complete
            started = stream("Hi")
        yield from started

    async def respond():
        stream = chunks()
        with suppress(BudgetExceededError):
            while await anyio.to_thread.run_sync(next, stream, None) is not None:
                pass

    await asyncio.gather(*(respond() for _ in range(16)))
    assert 0.2 <= tracker.total_cost == billed(provider) < 0.2 + 0.04


@frameworks
async def test_parallel_calls_of_unknown_length_stop_within_one_call(provider, framework):
    provider.reply = Reply(text="Long.", output_tokens=20_000)
    client = framework(provider, max_tokens=None)
    with framework.Handler(input_rate=0, output_rate=1e-5, max_cost=2) as handler:
        await asyncio.gather(*(client.aask() for _ in range(64)), return_exceptions=True)
    assert handler.tracker.total_cost == provider.cost(input=0, output=1e-5) == 2
    assert {request.limit for request in provider.requests} == {None}


async def test_a_short_reply_under_a_limit_says_nothing_of_calls_without_one(provider):
    provider.script(Reply(output_tokens=5))
    provider.reply = Reply(text="Long.", output_tokens=20_000, delay=0.02)
    with suppress(BudgetExceededError), LangChain.Handler(**RATES, max_cost=50):
        await langchain_models.openai_chat(provider, max_tokens=5).ainvoke("Ready?")
        await langchain_models.openai_chat(provider).abatch(["Hi"] * 16, return_exceptions=True)
    assert 50 <= billed(provider) < 70


async def test_a_sync_call_on_the_loop_is_not_refused_for_a_guess_on_another_thread(provider):
    provider.reply, model = (
        Reply(output_tokens=100, delay=0.2),
        langchain_models.openai_chat(provider),
    )
    with LangChain.Handler(**RATES, max_cost=10) as handler:
        on_a_thread = asyncio.create_task(asyncio.to_thread(model.invoke, "Hi"))
        await auntil(lambda: provider.requests)
        model.invoke("Hi")
        await on_a_thread
    assert handler.tracker.total_cost == billed(provider) == 0.2
