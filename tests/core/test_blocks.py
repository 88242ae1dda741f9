"""Only open `with` blocks count, however generators interleave them."""

import asyncio
import contextlib
import contextvars
import itertools

import pytest

from tests.core.clients import RATES, frameworks
from tests.loopback import Reply


@pytest.fixture(autouse=True)
def replies_of_100_tokens(provider):
    provider.reply = Reply(output_tokens=100)


def inside(handler):
    with handler:
        yield


@frameworks
@pytest.mark.parametrize("order", list(itertools.permutations(range(3))))
def test_generators_may_end_their_blocks_in_any_order(provider, framework, order):
    handlers = [framework.Handler(**RATES) for _ in range(3)]
    generators = [inside(handler) for handler in handlers]
    for generator in generators:
        next(generator)
    for number in order:
        framework(provider).ask()
        generators[number].close()
    framework(provider).ask()
    assert [handlers[number].tracker.usage.llm_calls for number in order] == [1, 2, 3]


@frameworks
@pytest.mark.filterwarnings("error::executionkit_integrations.CostWarning")
async def test_a_block_that_another_task_closes_stops_counting(provider, framework):
    handler = framework.Handler(**RATES, max_cost=0.15)

    async def answers():
        async with handler:
            yield await framework(provider).aask()

    generator = answers()
    await anext(generator)
    await asyncio.ensure_future(generator.aclose())  # As the loop does for one that is dropped.
    await framework(provider).aask()
    assert handler.tracker.total_cost == 0.1


@frameworks
def test_a_generator_on_a_thread_pool_leaves_the_block_around_it_open(provider, framework):
    handler = framework.Handler(**RATES)
    with handler:
        generator = inside(handler)
        for _ in range(2):  # A web framework takes each step in a new copy of the context.
            contextvars.copy_context().run(next, generator, None)
        framework(provider).ask()
    assert handler.tracker.total_cost == 0.1


@frameworks
def test_a_generator_on_a_thread_pool_leaves_every_block_around_it_open(provider, framework):
    outer, inner = framework.Handler(**RATES), framework.Handler(**RATES)
    with outer, inner:
        generator = inside(outer)
        for _ in range(2):
            contextvars.copy_context().run(next, generator, None)
        framework(provider).ask()
    assert (outer.tracker.total_cost, inner.tracker.total_cost) == (0.1, 0.1)


@frameworks
@pytest.mark.parametrize("way", ["exit stack", "subclass", "context manager"])
async def test_a_block_that_was_entered_indirectly_ends_in_another_task_too(
    provider, framework, way
):
    class Subclass(framework.Handler):
        def __enter__(self):
            return super().__enter__()

        def __exit__(self, *details):
            return super().__exit__(*details)

    handler = (Subclass if way == "subclass" else framework.Handler)(**RATES)

    async def answers():
        if way == "exit stack":
            async with contextlib.AsyncExitStack() as stack:
                await stack.enter_async_context(handler)
                yield await framework(provider).aask()
        else:
            with handler if way == "subclass" else contextlib.contextmanager(inside)(handler):
                yield await framework(provider).aask()

    generator = answers()
    await anext(generator)
    await asyncio.ensure_future(generator.aclose())
    await framework(provider).aask()
    assert handler.tracker.total_cost == 0.1
