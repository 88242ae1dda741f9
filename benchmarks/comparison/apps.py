"""The same small application in each framework, on its real OpenAI client."""

import asyncio

from langchain.agents import create_agent
from langchain_core.vectorstores import InMemoryVectorStore
from langgraph.errors import GraphRecursionError
from llama_index.core import VectorStoreIndex
from llama_index.core.agent.workflow import FunctionAgent
from llama_index.core.schema import TextNode

from tests.loopback import langchain_models, llama_index_models
from tests.providers.drivers import LangChain, LlamaIndex

from .workload import (
    CALLS,
    DOCUMENTS,
    EMBEDDING_MODEL,
    MODEL,
    OUTPUT_TOKENS,
    PASSAGES_PER_PROMPT,
    PROMPT,
    QUESTION,
)

_BATCH_SIZE = 100


def search() -> str:
    """Search the archive."""
    return "Nothing yet."


class LangChainApp(LangChain):
    def __init__(self, url, callbacks=None):
        self._url, self._callbacks = url, callbacks

    def model(self, **options):
        options |= {"model": MODEL, "max_tokens": OUTPUT_TOKENS, "stream_usage": True}
        return langchain_models.openai_chat(self._url, callbacks=self._callbacks, **options)

    def run_agent(self):
        agent = create_agent(self.model(), [search])
        try:
            agent.invoke({"messages": [PROMPT]}, {"recursion_limit": 2 * CALLS})
        except GraphRecursionError:
            return

    def index(self):
        """Embeds the documents, and returns a function that answers a question from them."""
        embeddings = langchain_models.openai_embeddings(
            self._url, model=EMBEDDING_MODEL, chunk_size=_BATCH_SIZE
        )
        store = InMemoryVectorStore.from_texts(DOCUMENTS, embeddings)
        chain = (
            store.as_retriever(search_kwargs={"k": PASSAGES_PER_PROMPT})
            | (lambda found: "\n\n".join([*(each.page_content for each in found), QUESTION]))
            | self.model()
        )
        return lambda: chain.invoke(QUESTION)


class LlamaIndexApp(LlamaIndex):
    def __init__(self, url, **options):
        self._url, self._options = url, options

    def model(self, **options):
        options |= {"model": MODEL, "max_tokens": OUTPUT_TOKENS}
        options["additional_kwargs"] = {"stream_options": {"include_usage": True}}
        return llama_index_models.openai_chat(self._url, **self._options, **options)

    def run_agent(self):
        async def run():
            agent = FunctionAgent(llm=self.model(), tools=[search])
            await agent.run(PROMPT, max_iterations=CALLS, early_stopping_method="generate")

        asyncio.run(run())

    def index(self):
        """Embeds the documents, and returns a function that answers a question from them."""
        embeddings = llama_index_models.openai_embeddings(
            self._url, model=EMBEDDING_MODEL, embed_batch_size=_BATCH_SIZE, **self._options
        )
        index = VectorStoreIndex(
            [TextNode(text=text) for text in DOCUMENTS], embed_model=embeddings
        )
        engine = index.as_query_engine(llm=self.model(), similarity_top_k=PASSAGES_PER_PROMPT)
        return lambda: engine.query(QUESTION)
