"""Whether time and memory grow with use, on the memory store."""

import asyncio
import gc
import sys

import httpx

from benchmarks.core_calls import RATES, USAGE, new_call
from benchmarks.instant import InstantChat, InstantLLM
from benchmarks.timing import Result, Work, compare, repeated
from executionkit_integrations import CostTracker
from executionkit_integrations._meter.handler import Metered
from executionkit_integrations.langchain import LangChainCostHandler
from executionkit_integrations.llama_index import LlamaIndexCostHandler

CALLS, BLOCKS, WAITERS = 1_000_000, 20_000, 10_000
CAP = 10**6
FLAT = 1.25
REQUEST = {"model": "gpt-4o", "messages": [{"role": "user", "content": "Hello"}]}
REPLY = {"model": "gpt-4o", "usage": {"prompt_tokens": 1000, "completion_tokens": 100}}


def measure() -> list[Result]:
    chat = InstantChat()
    return [
        *_many_calls(),
        _many_blocks("LangChain", LangChainCostHandler, lambda: chat.invoke("Hello")),
        # A model's own CallbackManager keeps the id of each event, with or without a handler.
        _many_blocks("LlamaIndex", LlamaIndexCostHandler, lambda: InstantLLM().complete("Hello")),
        _many_waiters(),
    ]


def _many_calls() -> list[Result]:
    """Each call is an HTTP request that the watcher reads, to a transport that answers at once."""
    client = httpx.Client(transport=httpx.MockTransport(lambda _: httpx.Response(200, json=REPLY)))

    def call():
        client.post("http://model.test/v1/chat/completions", json=REQUEST)

    def new_handler():
        return LangChainCostHandler(max_cost=CAP, watch="all", **RATES)

    with new_handler() as used:
        memory = _memory_kept(f"{CALLS:,} calls through the watcher", call, CALLS)
    assert used.tracker.usage.input_tokens == 1000 * (CALLS + 1)

    def more_calls(handler):
        with handler:
            repeated(call, 100)()

    timed = compare(
        f"A call after {CALLS:,} others, against one on a new tracker",
        FLAT,
        lambda: more_calls(used),
        lambda: more_calls(new_handler()),
        100,
    )
    return [timed, memory]


def _many_blocks(framework: str, kind: type, call: Work) -> Result:
    tracker = CostTracker(max_cost=CAP)

    def request():
        with kind(tracker.child(max_cost=1), **RATES):
            call()

    result = _memory_kept(f"{BLOCKS:,} `with` blocks in {framework}", request, BLOCKS)
    assert tracker.usage.llm_calls >= BLOCKS
    return result


def _many_waiters() -> Result:
    def lines_of(length):
        return repeated(lambda: asyncio.run(_wait_in_line(length)), WAITERS // length)

    name = f"A waiter among {WAITERS:,}, against one among {WAITERS // 10:,}"
    # Growth with the square of the line would make this 10x.
    return compare(name, 1.5, lines_of(WAITERS), lines_of(WAITERS // 10), WAITERS, turns=5)


async def _wait_in_line(length: int) -> None:
    """Each call reserves the whole cap, so they all queue, and then run one at a time."""
    handler = Metered(max_cost=1000, **RATES)

    async def call_in_turn():
        call = new_call(handler, output_limit=10**8)
        await call.astart()
        await asyncio.sleep(0)
        call.end(USAGE)

    tasks = [asyncio.create_task(call_in_turn()) for _ in range(length)]
    await asyncio.sleep(0)
    await asyncio.sleep(0)
    assert handler.tracker.usage.llm_calls == 1, "The other calls did not wait."
    await asyncio.gather(*tasks)


def _memory_kept(name: str, work: Work, times: int) -> Result:
    work()  # The first use imports modules.
    before = _bytes_in_use()
    repeated(work, times)()
    kept = _bytes_in_use() - before
    return f"Memory kept after {name}", "under 1 MB", f"{kept / 1e6:.2f} MB", kept < 1e6


def _bytes_in_use() -> int:
    """The size of all live Python objects. Tracing allocations would slow each call severalfold."""
    gc.collect()
    seen, total, pending = set(), 0, gc.get_objects()
    while pending:
        each = pending.pop()
        if id(each) not in seen:
            seen.add(id(each))
            total += sys.getsizeof(each)
            pending += gc.get_referents(each)
            if type(each) is dict:
                pending += each  # The collector leaves out keys that are all strings.
    return total
