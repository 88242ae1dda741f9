"""The table of docs/providers.md, and the check of one of its cells."""

import asyncio
import warnings
from pathlib import Path
from typing import NamedTuple

from executionkit_integrations import CostWarning, Rates
from tests.loopback import Reply
from tests.providers.drivers import LangChain, LlamaIndex, run

RATES = {"input": 3e-6, "output": 15e-6, "cache_read": 3e-7, "cache_write": 3.75e-6}
EMBEDDING_RATE = 2e-8

READS = {"cache_read_tokens": 600}
WRITES = READS | {"cache_write_5m_tokens": 250}
THINKS = READS | {"reasoning_tokens": 12}
UNASKED = {"usage": "last_chunk"}

# Each row's model factory, and the details that its provider reports.
MODELS = {
    "OpenAI chat": ("openai_chat", WRITES | THINKS),
    "OpenAI chat, stream usage off": ("openai_chat", READS),
    "OpenAI Responses": ("openai_responses", WRITES | THINKS),
    "OpenAI completions": ("openai_completions", {}),
    "Azure OpenAI": ("azure", THINKS),
    "Anthropic": ("anthropic", WRITES),
    "Gemini": ("gemini", THINKS),
    "Bedrock Converse": ("bedrock", WRITES),
    "Ollama": ("ollama", {}),
    "OpenAI-compatible": ("openai_chat", THINKS | {"usage": "every_chunk"}),
    "OpenRouter": ("openrouter", WRITES | THINKS | UNASKED),
    "Perplexity": ("perplexity", UNASKED),
    "Cohere": ("cohere", {}),
    "Mistral": ("mistral", READS | UNASKED),
    "Together": ("together", READS | UNASKED),
    "Groq": ("groq", THINKS | {"usage": "x_groq"}),
    "Hugging Face": ("hugging_face", UNASKED),
}
# The tests of these providers' packages are in tests/neighbours.
NEIGHBOURS = ("OpenRouter", "Perplexity", "Cohere", "Mistral", "Together", "Groq", "Hugging Face")


class Cell(NamedTuple):
    row: str
    framework: type
    streamed: bool
    promise: str

    def __str__(self):
        return f"{self.row}-{self.framework.name}{'-streamed' * self.streamed}"

    @property
    def needs_own_environment(self):
        return (self.row, self.framework) == ("Anthropic", LlamaIndex)

    @property
    def is_neighbour(self):
        return self.row in NEIGHBOURS


def cells():
    page = (Path(__file__).parents[2] / "docs/providers.md").read_text(encoding="utf-8")
    table = next(part for part in page.split("\n\n") if part.startswith("| Provider |"))
    header, _, *rows = [[c.strip() for c in line.split("|")[1:-1]] for line in table.splitlines()]
    return [
        Cell(row[0], LangChain if "Chain" in column else LlamaIndex, "streamed" in column, promise)
        for row in rows
        for column, promise in zip(header[1:], row[1:], strict=True)
        if promise
    ]


def check(cell, provider, awaited):
    stream_usage = "usage off" not in cell.row
    handler = cell.framework.handler(
        rates=Rates(**RATES), embedding_rate=EMBEDDING_RATE, max_cost=10, stream_usage=stream_usage
    )
    with warnings.catch_warnings(record=True) as caught, handler:
        warnings.simplefilter("always", CostWarning)
        if "embeddings" in cell.row:
            _embed(cell, provider, handler, awaited)
        else:
            provider.reply = Reply(input_tokens=1000, output_tokens=30, **MODELS[cell.row][1])
            model = _model(cell, provider, stream_usage)
            run(cell.framework, model, streamed=cell.streamed, awaited=awaited)

    status, bill = handler.tracker.status(), provider.bill
    warned = [each for each in caught if each.category is CostWarning]
    assert status.reserved == 0
    if cell.promise == "exact":
        assert status.total_cost == provider.cost(**RATES, embedding=EMBEDDING_RATE) > 0
        assert (status.estimated_part, warned) == (0, [])
        for kind in ("input", "output", "cache_read", "cache_write", "reasoning", "embedding"):
            assert getattr(status.usage, f"{kind}_tokens") == getattr(bill, f"{kind}_tokens")
    else:
        assert cell.promise == "estimated"
        assert status.estimated_part == status.total_cost > 0
        assert len(warned) == 1


def _model(cell, provider, stream_usage):
    factory = MODELS[cell.row][0]
    if cell.framework is LangChain and factory == "openai_chat":
        return cell.framework.models.openai_chat(provider, stream_usage=stream_usage)
    if cell.row == "OpenAI-compatible":
        factory = "openai_like"
    return getattr(cell.framework.models, factory)(provider)


def _embed(cell, provider, handler, awaited):
    from langchain_core.embeddings import FakeEmbeddings
    from llama_index.core import MockEmbedding

    from executionkit_integrations.langchain import MeteredEmbeddings

    model = cell.framework.models.openai_embeddings(provider)
    is_other = cell.row.startswith("Other")
    if cell.framework is LangChain:
        model = MeteredEmbeddings(FakeEmbeddings(size=4) if is_other else model, handler)
        embed, aembed = model.embed_documents, model.aembed_documents
    else:
        model = MockEmbedding(embed_dim=4) if is_other else model
        embed, aembed = model.get_text_embedding_batch, model.aget_text_embedding_batch
    texts = ["The first document.", "And then the second one."]
    vectors = asyncio.run(aembed(texts)) if awaited else embed(texts)
    assert len(vectors) == 2
