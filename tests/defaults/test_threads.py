"""A block reaches the threads that its code starts, and nobody else's work."""

import asyncio
import contextvars
import queue
import threading
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.pool import ThreadPool

import pytest
from langchain_core.runnables import RunnableLambda
from langchain_core.tools import tool
from llama_index.core.llms import CompletionResponse
from llama_index.core.llms.callbacks import llm_completion_callback

from executionkit_integrations import BudgetExceededError
from tests.core.clients import RATES, LangChain, LlamaIndex, billed, frameworks
from tests.llama_index.helpers import Local
from tests.loopback import Reply
from tests.wire.helpers import CHAT, openai_client


@pytest.fixture(autouse=True)
def replies_of_100_tokens(provider):
    provider.reply = Reply(output_tokens=100)


@frameworks
def test_a_pools_tasks_are_counted_and_capped(provider, framework):
    client, handler = framework(provider), framework.Handler(**RATES, max_cost=0.5)
    with pytest.raises(BudgetExceededError), handler, ThreadPoolExecutor(8) as pool:
        list(pool.map(client.ask, ["Hi"] * 48))
    assert handler.tracker.total_cost == billed(provider) == 0.5


@frameworks
def test_a_pools_thread_bills_whoever_gave_it_each_task(provider, framework):
    client, sdk = framework(provider), openai_client(provider)
    ann, bob = framework.Handler(**RATES), framework.Handler(**RATES)
    release = threading.Event()
    with ThreadPoolExecutor(1) as pool:
        with ann:
            pool.submit(client.ask).result()  # This starts the pool's only thread.
            contextvars.Context().run(pool.submit, client.ask).result()  # Somebody with no block.
        with bob:
            late = pool.submit(lambda: release.wait() and sdk.chat.completions.create(**CHAT))
        release.set()
        late.result()
    assert (ann.tracker.total_cost, bob.tracker.total_cost, billed(provider)) == (0.1, 0.1, 0.3)


@frameworks
def test_another_thread_is_covered_only_while_the_block_is_open(provider, framework):
    client, jobs = framework(provider), queue.Queue()

    def work():
        for prompt in iter(jobs.get, None):
            client.ask(prompt)
            jobs.task_done()

    with framework.Handler(**RATES) as handler:
        worker = threading.Thread(target=work)
        worker.start()
        jobs.put("For the first user.")
        jobs.join()
    jobs.put("For the next.")
    jobs.put(None)
    worker.join()
    assert (handler.tracker.total_cost, billed(provider)) == (0.1, 0.2)


def test_a_pool_inside_a_step_is_covered_by_the_steps_handler(provider):
    client, handler = LangChain(provider), LangChain.Handler(**RATES, max_cost=0.5)

    def fan_out(prompt):
        with ThreadPoolExecutor(4) as pool:
            return list(pool.map(client.ask, [prompt] * 20))

    with pytest.raises(BudgetExceededError):
        RunnableLambda(fan_out).invoke("Hi", {"callbacks": [handler]})
    assert handler.tracker.total_cost == billed(provider) == 0.5


async def test_two_users_with_the_same_prompt_each_pay_for_their_own_call():
    in_flight, may_end = asyncio.Event(), asyncio.Event()

    class Slow(Local):
        @llm_completion_callback()
        async def acomplete(self, prompt, formatted=False, **kwargs):
            in_flight.set()
            await may_end.wait()
            return CompletionResponse(text="One two", raw=self.raw)

    llm, ann, bob = Slow(), LlamaIndex.Handler(**RATES), LlamaIndex.Handler(**RATES)

    async def anns_request():
        with ann:
            await llm.acomplete("Hello")

    def bobs_request():
        with bob:
            llm.complete("Hello")

    running = asyncio.create_task(anns_request())
    await in_flight.wait()
    await asyncio.to_thread(bobs_request)
    may_end.set()
    await running
    assert (ann.tracker.total_cost, bob.tracker.total_cost) == (0.02, 0.02)


@pytest.mark.parametrize("method", ["map", "imap", "imap_unordered"])
def test_a_multiprocessing_thread_pool_that_is_older_than_the_block_is_covered(provider, method):
    client = LangChain(provider)
    with ThreadPool(2) as pool:
        with LangChain.Handler(**RATES) as handler:
            list(getattr(pool, method)(client.ask, ["Hi"] * 2))
            pool.apply(func=client.ask)
        pool.apply(client.ask)
    assert (handler.tracker.total_cost, billed(provider)) == (0.3, 0.4)


@pytest.mark.parametrize("as_a_step", [RunnableLambda, tool(description="Starts a worker.")])
def test_a_steps_handler_covers_its_thread_while_the_step_runs(provider, as_a_step):
    client, handler, jobs = LangChain(provider), LangChain.Handler(**RATES), queue.Queue()

    def work():
        for prompt in iter(jobs.get, None):
            client.ask(prompt)
            jobs.task_done()

    def start_the_worker(prompt: str):
        worker.start()
        jobs.put(prompt)
        jobs.join()

    worker = threading.Thread(target=work)
    as_a_step(start_the_worker).invoke("Hi", {"callbacks": [handler]})
    jobs.put("For the next user.")
    jobs.put(None)
    worker.join()
    assert (handler.tracker.total_cost, billed(provider)) == (0.1, 0.2)


@frameworks
async def test_a_block_holds_in_a_sync_generator_that_a_web_server_streams(provider, framework):
    from starlette.concurrency import iterate_in_threadpool

    client, handler = framework(provider), framework.Handler(**RATES, max_cost=0.3)

    def answers():
        with handler:
            for _ in range(10):
                yield client.ask()

    with pytest.raises(BudgetExceededError):
        async for _ in iterate_in_threadpool(answers()):
            pass
    assert handler.tracker.total_cost == billed(provider) == 0.3
