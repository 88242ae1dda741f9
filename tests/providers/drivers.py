"""One way to make a call in either framework. Imports are lazy: some environments have only one."""

import asyncio
from importlib import import_module

from tests.loopback import langchain_models, llama_index_models

PROMPT = "Tell me about the quick brown fox, please."


class LangChain:
    name = "LangChain"
    models = langchain_models

    @staticmethod
    def handler(*args, **options):
        module = import_module("executionkit_integrations.langchain")
        return module.LangChainCostHandler(*args, **options)

    @staticmethod
    def call(model, prompt=PROMPT):
        return model.invoke(prompt)

    @staticmethod
    def stream(model, prompt=PROMPT):
        return model.stream(prompt)

    @staticmethod
    async def acall(model, prompt=PROMPT):
        return await model.ainvoke(prompt)

    @staticmethod
    async def astream(model, prompt=PROMPT):
        return model.astream(prompt)


class LlamaIndex:
    name = "LlamaIndex"
    models = llama_index_models

    @staticmethod
    def handler(*args, **options):
        module = import_module("executionkit_integrations.llama_index")
        return module.LlamaIndexCostHandler(*args, **options)

    @staticmethod
    def call(model, prompt=PROMPT):
        return model.chat(_messages(prompt))

    @staticmethod
    def stream(model, prompt=PROMPT):
        return model.stream_chat(_messages(prompt))

    @staticmethod
    async def acall(model, prompt=PROMPT):
        return await model.achat(_messages(prompt))

    @staticmethod
    async def astream(model, prompt=PROMPT):
        return await model.astream_chat(_messages(prompt))


def run(framework, model, *, streamed, awaited=False, prompt=PROMPT):
    """Make one call, and read it to its end."""

    async def arun():
        if not streamed:
            return await framework.acall(model, prompt)
        return [chunk async for chunk in await framework.astream(model, prompt)]

    if awaited:
        return asyncio.run(arun())
    return list(framework.stream(model, prompt)) if streamed else framework.call(model, prompt)


def _messages(prompt):
    from llama_index.core.llms import ChatMessage

    return [ChatMessage(prompt)]
