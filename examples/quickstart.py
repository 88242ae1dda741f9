"""A runaway agent in LangChain and one in LlamaIndex. Each answers before its cap is spent."""

import asyncio

from _langchain_model import chat_model
from _llama_index_model import llm
from _options import make_parser, parse_options
from langchain.agents import create_agent
from llama_index.core.agent.workflow import FunctionAgent

from executionkit_integrations import CostTracker
from executionkit_integrations.langchain import BudgetMiddleware, LangChainCostHandler
from executionkit_integrations.llama_index import LlamaIndexCostHandler

TASK = "Call check_build until the build is done."


def check_build() -> str:
    """Say whether the build is done."""
    return "Still running. Check again."  # It never is.


async def ask_langchain(model, budget, rates):
    middleware = BudgetMiddleware(LangChainCostHandler(budget, rates=rates), on_limit="answer")
    agent = create_agent(model, tools=[check_build], middleware=[middleware])
    state = await agent.ainvoke({"messages": [TASK]})
    return state["messages"][-1].text


async def ask_llama_index(model, budget, rates):
    agent = FunctionAgent(llm=model, tools=[check_build])
    async with LlamaIndexCostHandler(budget, rates=rates, on_limit="answer"):
        return await agent.run(TASK, max_iterations=500)


options = parse_options(make_parser(__doc__, max_cost=0.10))
tracker = CostTracker(name="quickstart")

for name, ask, model in [
    ("langchain", ask_langchain, chat_model(options)),
    ("llama-index", ask_llama_index, llm(options)),
]:
    budget = tracker.child(name, max_cost=options.max_cost)
    answer = asyncio.run(ask(model, budget, options.rates))
    print(f"The {name} agent spent {budget.total_cost} of {options.max_cost}: {answer}")

print(f"\n{tracker.report(by='budget')}")
