"""Real clients under a handler, at one price: each call costs COST."""

from executionkit_integrations.langchain import LangChainCostHandler
from executionkit_integrations.llama_index import LlamaIndexCostHandler
from tests.loopback import Reply, langchain_models, llama_index_models

RATES = {"input_rate": 1e-5, "output_rate": 1e-3}
REPLY = Reply(text="paid for", input_tokens=1000, output_tokens=90)
COST = 0.1


def billed(provider):
    return float(provider.cost(input=RATES["input_rate"], output=RATES["output_rate"]))


class LangChainCaller:
    def __init__(self, provider, tracker, **options):
        self.handler = LangChainCostHandler(tracker, **RATES, **options)
        self.model = langchain_models.openai_chat(provider, max_tokens=90, callbacks=[self.handler])

    def ask(self):
        return self.model.invoke("a secret question").content

    async def aask(self):
        return (await self.model.ainvoke("a secret question")).content


class LlamaIndexCaller:
    def __init__(self, provider, tracker, **options):
        self.handler = LlamaIndexCostHandler(tracker, **RATES, **options)
        self.model = llama_index_models.openai_chat(provider, max_tokens=90)
        self.handler.attach(self.model)

    def ask(self):
        return self.model.complete("a secret question").text

    async def aask(self):
        return (await self.model.acomplete("a secret question")).text


CALLERS = [LangChainCaller, LlamaIndexCaller]
