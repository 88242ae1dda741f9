"""A call's processor time with our handler, a cap set, and with the framework's own counter."""

import asyncio
import multiprocessing
from concurrent.futures import ProcessPoolExecutor

from langchain_core.callbacks import UsageMetadataCallbackHandler
from langchain_core.messages import AIMessage, HumanMessage
from llama_index.core.callbacks import CallbackManager, TokenCountingHandler

from benchmarks.instant import CHUNKS, InstantChat, InstantLLM
from benchmarks.timing import Result, compare, cpu_seconds
from executionkit_integrations.langchain import LangChainCostHandler
from executionkit_integrations.llama_index import LlamaIndexCostHandler

OPTIONS = {"input_rate": 3e-6, "output_rate": 15e-6, "max_cost": 10**6}
QUESTION = "What is the capital of France, and how many people live there?"
HISTORY = [kind(QUESTION * 3) for _ in range(100) for kind in (HumanMessage, AIMessage)]
CALLS = 50


def measure() -> list[Result]:
    return [*_langchain(), _llama_index()]


def _langchain() -> list[Result]:
    model = InstantChat()
    handlers = (LangChainCostHandler(**OPTIONS), UsageMetadataCallbackHandler())

    def row(name, target, work, calls):
        sides = [lambda config={"callbacks": [each]}: work(config) for each in handlers]
        return compare(name, target, *sides, calls)

    def invoke(prompt):
        return lambda config: [model.invoke(prompt, config) for _ in range(CALLS)]

    async def ainvoke(prompt, config):
        for _ in range(CALLS // 2):
            await model.ainvoke(prompt, config)

    with asyncio.Runner() as runner:
        rows = [
            row("LangChain `invoke`", 1.10, invoke(QUESTION), CALLS),
            row("`invoke` with 200 messages", 1.00, invoke(HISTORY), CALLS),
            row("`ainvoke`", 0.50, lambda c: runner.run(ainvoke(QUESTION, c)), CALLS // 2),
            row(
                "`ainvoke` with 200 messages",
                0.50,
                lambda c: runner.run(ainvoke(HISTORY, c)),
                CALLS // 2,
            ),
            row(f"A stream of {CHUNKS:,} chunks", 1.10, lambda c: list(model.stream("Go", c)), 1),
        ]
    ours, theirs = handlers
    assert ours.tracker.usage.output_tokens == theirs.usage_metadata["instant"]["output_tokens"]
    return rows


def _llama_index() -> Result:
    """Our hooks are process-wide, so each side has a process of its own."""
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, context) as ours, ProcessPoolExecutor(1, context) as theirs:
        return compare(
            "LlamaIndex `complete`",
            1.20,
            lambda: ours.submit(_complete, is_ours=True).result(),
            lambda: theirs.submit(_complete, is_ours=False).result(),
            CALLS,
            clock=lambda work: work(),
        )


def _complete(is_ours: bool) -> float:
    handler = LlamaIndexCostHandler(**OPTIONS) if is_ours else TokenCountingHandler()
    model = InstantLLM(callback_manager=CallbackManager([handler]))
    seconds = cpu_seconds(lambda: [model.complete(QUESTION) for _ in range(CALLS)])
    counted = handler.tracker.usage.input_tokens if is_ours else handler.prompt_llm_token_count
    assert counted == 100 * CALLS
    return seconds
