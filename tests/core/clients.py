"""A real client under a handler in each framework, behind one set of methods."""

from typing import ClassVar

import pytest

from executionkit_integrations.langchain import LangChainCostHandler
from executionkit_integrations.llama_index import LlamaIndexCostHandler
from tests.loopback import langchain_models, llama_index_models

# Input is free, so that a reply of 100 tokens costs 0.1 whatever the prompt.
RATES = {"input_rate": 0, "output_rate": 0.001}


class LangChain:
    Handler = LangChainCostHandler
    STREAM_USAGE: ClassVar = {"stream_usage": True}

    def __init__(self, provider, **options):
        self.model = langchain_models.openai_chat(provider, **{"max_tokens": 100} | options)

    def ask(self, prompt="Hi"):
        return self.model.invoke(prompt).text

    async def aask(self, prompt="Hi"):
        return (await self.model.ainvoke(prompt)).text

    def stream(self, prompt="Hi"):
        return self.model.stream(prompt)


class LlamaIndex:
    Handler = LlamaIndexCostHandler
    STREAM_USAGE: ClassVar = {}

    def __init__(self, provider, **options):
        self.model = llama_index_models.openai_chat(provider, **{"max_tokens": 100} | options)

    def ask(self, prompt="Hi"):
        return self.model.complete(prompt).text

    async def aask(self, prompt="Hi"):
        return (await self.model.acomplete(prompt)).text

    def stream(self, prompt="Hi"):
        return self.model.stream_complete(prompt)


frameworks = pytest.mark.parametrize("framework", [LangChain, LlamaIndex])
estimates_are_expected = pytest.mark.filterwarnings("ignore:The cost of a call.*is an estimate")


def billed(provider):
    provider.wait_idle()
    return provider.cost(input=0, output=0.001)
