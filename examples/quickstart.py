"""A runaway agent in LangChain and one in LlamaIndex, each stopped at its cap."""

import asyncio

from _langchain_model import chat_model
from _llama_index_model import llm
from _options import make_parser, parse_options
from langchain.agents import create_agent
from llama_index.core.agent.workflow import FunctionAgent

from executionkit_integrations import BudgetExceededError, CostTracker
from executionkit_integrations.langchain import LangChainCostHandler
from executionkit_integrations.llama_index import LlamaIndexCostHandler

TASK = "Call check_build until the build is done."


def check_build() -> str:
    """Say whether the build is done."""
    return "Still running. Check again."  # It never is.


async def run_langchain_agent(model, budget, rates):
    agent = create_agent(model, tools=[check_build])
    async with LangChainCostHandler(budget, rates=rates):
        await agent.ainvoke({"messages": [TASK]}, {"recursion_limit": 1000})


async def run_llama_index_agent(model, budget, rates):
    agent = FunctionAgent(llm=model, tools=[check_build])
    async with LlamaIndexCostHandler(budget, rates=rates):
        await agent.run(TASK, max_iterations=500)


options = parse_options(make_parser(__doc__, max_cost=0.05))
tracker = CostTracker(name="quickstart")

for name, run, model in [
    ("langchain", run_langchain_agent, chat_model(options)),
    ("llama-index", run_llama_index_agent, llm(options)),
]:
    budget = tracker.child(name, max_cost=options.max_cost)
    try:
        asyncio.run(run(model, budget, options.rates))
    except BudgetExceededError as error:
        print(f"The {name} agent was stopped:\n  {error}\n")
    else:
        print(f"The {name} agent ended by itself, under its cap.\n")

print(tracker.report(by="budget"), end="\n\n")
print(tracker)
