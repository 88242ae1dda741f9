"""Processor time with our handler, a cap set, and with the framework's own counter.

Our wraps are process-wide, so each side has a process of its own, with one framework's handler as
an application would. The provider runs in this process, where its time does not count.
"""

import multiprocessing
import statistics
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from dataclasses import dataclass
from functools import cache

import httpx
from langchain_core.callbacks import UsageMetadataCallbackHandler
from llama_index.core.callbacks import CallbackManager, TokenCountingHandler
from llama_index.core.llms import ChatMessage

from benchmarks.timing import cpu_seconds, repeated
from tests.loopback import Provider, Reply, langchain_models, llama_index_models

OPTIONS = {"input_rate": 3e-6, "output_rate": 15e-6, "max_cost": 10**6}
QUESTION = "What is the capital of France, and how many people live there?"
CHUNKS = 1000
INPUT_TOKENS = 100
ROUNDS = 101


class LangChain:
    def __init__(self, is_ours: bool, url: str) -> None:
        self.handler = UsageMetadataCallbackHandler()
        if is_ours:
            from executionkit_integrations.langchain import LangChainCostHandler

            self.handler = LangChainCostHandler(**OPTIONS)
        self.config = {"callbacks": [self.handler]}
        self.chat = langchain_models.openai_chat(url, stream_usage=True)

    def counted_input_tokens(self) -> int:
        if isinstance(self.handler, UsageMetadataCallbackHandler):
            return sum(each["input_tokens"] for each in self.handler.usage_metadata.values())
        return self.handler.tracker.usage.input_tokens

    def call(self) -> None:
        self.chat.invoke(QUESTION, self.config)

    def stream(self) -> None:
        list(self.chat.stream(QUESTION, self.config))


class LlamaIndex:
    def __init__(self, is_ours: bool, url: str) -> None:
        self.handler = TokenCountingHandler()
        if is_ours:
            from executionkit_integrations.llama_index import LlamaIndexCostHandler

            self.handler = LlamaIndexCostHandler(**OPTIONS)
        manager = CallbackManager([self.handler])
        self.llm = llama_index_models.openai_chat(url, callback_manager=manager)

    def counted_input_tokens(self) -> int:
        if isinstance(self.handler, TokenCountingHandler):
            return self.handler.prompt_llm_token_count
        return self.handler.tracker.usage.input_tokens

    def call(self) -> None:
        self.llm.chat([ChatMessage(QUESTION)])

    def stream(self) -> None:
        with_usage = {"include_usage": True}
        list(self.llm.stream_chat([ChatMessage(QUESTION)], stream_options=with_usage))


class Bystander(LangChain):
    """The rest of a program that has a handler, outside any block or run."""

    def __init__(self, is_ours: bool, url: str) -> None:
        super().__init__(is_ours, url)
        self.client = httpx.Client(transport=httpx.MockTransport(lambda _: httpx.Response(200)))
        self.pool = ThreadPoolExecutor(1)

    def request(self) -> None:
        self.client.post("http://shop.test/orders", json={"item": "tea"})

    def task(self) -> None:
        self.pool.submit(int).result()


@dataclass(frozen=True)
class Row:
    name: str
    method: str
    times: int
    input_tokens: int = INPUT_TOKENS
    output_tokens: int = 20


def _model_rows(framework: str) -> list[Row]:
    return [
        Row(f"{framework}, a call on the OpenAI client", "call", 20),
        Row(f"{framework}, a stream of {CHUNKS:,} chunks", "stream", 1, output_tokens=CHUNKS),
    ]


ROWS = {
    LangChain: _model_rows("LangChain"),
    LlamaIndex: _model_rows("LlamaIndex"),
    Bystander: [
        Row("An httpx request that is no model's", "request", 200, input_tokens=0),
        Row("A thread pool's task", "task", 500, input_tokens=0),
    ],
}


def measure() -> list[list[str]]:
    with Provider() as provider:
        rows = [cells for program in ROWS for cells in _measure(program, provider)]
    return [["Work", "With this package", "Without", "Ratio"], *rows]


def _measure(program: type, provider: Provider) -> list[list[str]]:
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, context) as ours, ProcessPoolExecutor(1, context) as theirs:

        def one_round(row: Row, number: int) -> tuple[float, float]:
            """The sides alternate in going first, so that both meet the same machine."""
            seconds = {
                side: side.submit(_seconds, program, row, side is ours, provider.url).result()
                for side in ((ours, theirs) if number % 2 else (theirs, ours))
            }
            return seconds[ours], seconds[theirs]

        def cells(row: Row) -> list[str]:
            provider.reply = Reply(input_tokens=INPUT_TOKENS, output_tokens=row.output_tokens)
            _warm_up, *rounds = (one_round(row, number) for number in range(ROUNDS + 1))
            medians = (statistics.median(side) / row.times for side in zip(*rounds, strict=True))
            ratio = statistics.median(mine / other for mine, other in rounds)
            return [row.name, *(f"{each * 1e6:,.0f} µs" for each in medians), f"{ratio:.2f}x"]

        return [cells(row) for row in ROWS[program]]


@cache
def _side(program: type, is_ours: bool, url: str) -> LangChain | LlamaIndex:
    return program(is_ours, url)


def _seconds(program: type, row: Row, is_ours: bool, url: str) -> float:
    side = _side(program, is_ours, url)
    before = side.counted_input_tokens()
    seconds = cpu_seconds(repeated(getattr(side, row.method), row.times))
    assert side.counted_input_tokens() - before == row.input_tokens * row.times
    return seconds
