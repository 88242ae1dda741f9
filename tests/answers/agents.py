"""A research agent that never stops by itself, in each framework and on each provider."""

import asyncio
from dataclasses import dataclass

from langchain.agents import create_agent
from langchain_core.tools import tool
from llama_index.core.agent.workflow import AgentWorkflow, FunctionAgent, ReActAgent
from llama_index.core.tools import FunctionTool

from executionkit_integrations.langchain import BudgetMiddleware, LangChainCostHandler
from executionkit_integrations.llama_index import LlamaIndexCostHandler
from tests.loopback import Reply, ToolCall, langchain_models, llama_index_models

RATES = {"input_rate": 3e-6, "output_rate": 15e-6}
ANSWER = "Here is what I found."
ASKED_TO_ANSWER = "final answer now"


def page(size):
    return ("The fox ran on. " * (size // 16 + 1))[:size]


def researcher(calls=1, tool_name=None):
    """It calls a tool until it is told to answer."""

    def reply(request):
        if "> Tool Name" in request.text:
            action = f"Thought: More.\nAction: {tool_name or 'search'}\nAction Input: {{}}"
            return Reply(
                f"Thought: Done.\nAnswer: {ANSWER}" if ASKED_TO_ANSWER in request.text else action
            )
        if ASKED_TO_ANSWER in request.text:
            return Reply(ANSWER)
        return Reply(tool_calls=[ToolCall(tool_name)] * calls)

    return reply


def bill(provider):
    provider.wait_idle()
    return provider.cost(input=3e-6, output=15e-6)


@dataclass
class Result:
    text: str
    figures: dict | None  # The budget's, if the agent was stopped.
    whole: object


class LangChain:
    models = langchain_models

    @staticmethod
    def tool(function, name="search"):
        return tool(name, description="Finds pages.")(lambda: function())

    @classmethod
    def start(
        cls, model, tools, tracker, on_limit="answer", agent=None, stop="at_limit", **options
    ):
        """Returns an async function that runs the agent."""
        handler = LangChainCostHandler(tracker, **RATES, stop=stop)
        middleware = [BudgetMiddleware(handler, on_limit, **options)]
        graph = create_agent(model, tools, middleware=middleware, **agent or {})

        async def ask():
            return cls.result(await cls.run(graph, {"messages": ["Research foxes."]}))

        return ask

    @staticmethod
    def result(state):
        last = state["messages"][-1]
        return Result(last.text, last.response_metadata.get("budget_exceeded"), state)

    @staticmethod
    async def run(graph, question):
        return await graph.ainvoke(question)


class LangChainSync(LangChain):
    @staticmethod
    async def run(graph, question):
        return await asyncio.to_thread(graph.invoke, question)


class LangChainStreamed(LangChain):
    @staticmethod
    async def run(graph, question):
        steps = [each async for each in graph.astream(question, stream_mode=["messages", "values"])]
        return [state for mode, state in steps if mode == "values"][-1]


class Function:
    models = llama_index_models
    streaming = True

    @staticmethod
    def tool(function, name="search"):
        return FunctionTool.from_defaults(lambda: function(), name=name, description="Finds pages.")

    @classmethod
    def agent(cls, model, tools, **options):
        return FunctionAgent(llm=model, tools=tools, streaming=cls.streaming, **options)

    @classmethod
    def start(cls, model, tools, tracker, on_limit="answer", agent=None, **options):
        built = cls.agent(model, tools, **agent or {})

        async def ask():
            async with LlamaIndexCostHandler(tracker, **RATES, on_limit=on_limit, **options):
                return cls.result(await built.run("Research foxes.", max_iterations=1000))

        return ask

    @staticmethod
    def result(output):
        return Result(str(output), output.response.additional_kwargs.get("budget_exceeded"), output)


class FunctionWhole(Function):
    streaming = False


class ReAct(Function):
    @classmethod
    def agent(cls, model, tools, **options):
        return ReActAgent(llm=model, tools=tools, **options)


class Workflow(Function):
    @classmethod
    def agent(cls, model, tools, **options):
        return AgentWorkflow([FunctionAgent(llm=model, tools=tools)], **options)
