"""A call's processor time with our handler, a cap set, and with the framework's own counter.

Our hooks are process-wide, so each side has a process of its own. The provider runs in this one,
where its time does not count.
"""

import asyncio
import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from functools import cache

from langchain_core.callbacks import UsageMetadataCallbackHandler
from langchain_core.messages import AIMessage, HumanMessage
from llama_index.core.callbacks import CallbackManager, TokenCountingHandler
from llama_index.core.llms import ChatMessage

from benchmarks.instant import InstantChat, InstantLLM
from benchmarks.timing import Result, compare, cpu_seconds
from executionkit_integrations.langchain import LangChainCostHandler
from executionkit_integrations.llama_index import LlamaIndexCostHandler
from tests.loopback import Provider, Reply, langchain_models, llama_index_models

OPTIONS = {"input_rate": 3e-6, "output_rate": 15e-6, "max_cost": 10**6}
QUESTION = "What is the capital of France, and how many people live there?"
HISTORY = [kind(QUESTION * 3) for _ in range(100) for kind in (HumanMessage, AIMessage)]
CHUNKS = 1000
INPUT_TOKENS = 100
TURNS = 41


class Side:
    """Each framework's models, under our handlers or under its own counter."""

    def __init__(self, is_ours: bool, url: str) -> None:
        self.is_ours = is_ours
        if is_ours:
            self.handlers = [LangChainCostHandler(**OPTIONS), LlamaIndexCostHandler(**OPTIONS)]
        else:
            self.handlers = [UsageMetadataCallbackHandler(), TokenCountingHandler()]
        self.config = {"callbacks": self.handlers[:1]}
        manager = CallbackManager(self.handlers[1:])
        self.chat = langchain_models.openai_chat(url, stream_usage=True)
        self.llm = llama_index_models.openai_chat(url, callback_manager=manager)
        self.instant_chat = InstantChat()
        self.instant_llm = InstantLLM(callback_manager=manager)
        self.loop = asyncio.new_event_loop()

    def counted_input_tokens(self) -> int:
        if self.is_ours:
            return sum(each.tracker.usage.input_tokens for each in self.handlers)
        langchain, llama_index = self.handlers
        in_langchain = sum(each["input_tokens"] for each in langchain.usage_metadata.values())
        return in_langchain + llama_index.prompt_llm_token_count

    def invoke(self) -> None:
        self.chat.invoke(QUESTION, self.config)

    def stream(self) -> None:
        list(self.chat.stream(QUESTION, self.config))

    def llm_chat(self) -> None:
        self.llm.chat([ChatMessage(QUESTION)])

    def llm_stream(self) -> None:
        with_usage = {"include_usage": True}
        list(self.llm.stream_chat([ChatMessage(QUESTION)], stream_options=with_usage))

    def instant_invoke(self) -> None:
        self.instant_chat.invoke(QUESTION, self.config)

    def instant_history(self) -> None:
        self.instant_chat.invoke(HISTORY, self.config)

    def instant_ainvoke(self) -> None:
        self.loop.run_until_complete(self.instant_chat.ainvoke(QUESTION, self.config))

    def instant_complete(self) -> None:
        self.instant_llm.complete(QUESTION)


@dataclass(frozen=True)
class Row:
    name: str
    target: float
    method: str
    calls: int
    output_tokens: int = 20


ROWS = [
    Row("LangChain, a call on the OpenAI client", 1.25, "invoke", 20),
    Row("LlamaIndex, a call on the OpenAI client", 1.25, "llm_chat", 20),
    Row(f"LangChain, a stream of {CHUNKS:,} chunks", 1.10, "stream", 1, CHUNKS),
    Row(f"LlamaIndex, a stream of {CHUNKS:,} chunks", 1.10, "llm_stream", 1, CHUNKS),
    Row("An instant model: `invoke`", 1.7, "instant_invoke", 50),
    Row("An instant model: `ainvoke`", 0.6, "instant_ainvoke", 25),
    Row("An instant model: LlamaIndex `complete`", 2.2, "instant_complete", 50),
    Row("An instant model: `invoke` with 200 messages", 1.0, "instant_history", 25),
]


def measure() -> list[Result]:
    context = multiprocessing.get_context("spawn")
    with (
        Provider() as provider,
        ProcessPoolExecutor(1, context) as ours,
        ProcessPoolExecutor(1, context) as theirs,
    ):

        def measure_row(row: Row) -> Result:
            provider.reply = Reply(input_tokens=INPUT_TOKENS, output_tokens=row.output_tokens)
            return compare(
                row.name,
                row.target,
                lambda: ours.submit(_seconds, row, True, provider.url).result(),
                lambda: theirs.submit(_seconds, row, False, provider.url).result(),
                row.calls,
                clock=lambda work: work(),
                turns=TURNS,
            )

        return [measure_row(row) for row in ROWS]


_side = cache(Side)


def _seconds(row: Row, is_ours: bool, url: str) -> float:
    side = _side(is_ours, url)
    call, before = getattr(side, row.method), side.counted_input_tokens()
    seconds = cpu_seconds(lambda: [call() for _ in range(row.calls)])
    assert side.counted_input_tokens() - before == INPUT_TOKENS * row.calls
    return seconds
