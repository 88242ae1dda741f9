"""More graphs for the server that serves the prepaid example. It loads this file by its path."""

import os
import time

from deepagents import create_deep_agent
from langchain.agents import create_agent
from langchain.agents.middleware import SummarizationMiddleware
from langchain_openai import ChatOpenAI, OpenAIEmbeddings
from langgraph.config import get_config
from langgraph.graph import START, MessagesState, StateGraph
from openai import AsyncOpenAI
from prepaid import count_words, handler, model, rates

from executionkit_integrations import CostTracker
from executionkit_integrations.langchain import BudgetMiddleware, LangChainCostHandler

pauses = BudgetMiddleware(handler, on_limit="interrupt", message="Top up to go on.")
pausing = create_agent(model, [count_words], middleware=[pauses]).with_config(callbacks=[handler])

stops = BudgetMiddleware(handler, on_limit="end", message="You have no credit left.")
deep = create_deep_agent(model, middleware=[stops]).with_config(callbacks=[handler])


def budget_made_on_the_loop(config):
    """The server calls this on its event loop, where it fails any run that blocks."""
    details = config["configurable"]
    company = CostTracker(name="acme", store=details.get("spend_store", "sqlite:///spend.db"))
    return company.child(details["user_id"], max_cost=1, per="day")


async def search() -> str:
    """A paid tool."""
    await budget_made_on_the_loop(get_config()).acharge(0.01, step="search")
    return "Found."


def look_up() -> str:
    """A paid tool, which runs on a thread."""
    budget_made_on_the_loop(get_config()).charge(0.02, step="look_up")
    return "Found."


sdk = AsyncOpenAI(base_url=os.environ["BASE_URL"], api_key="loopback").chat.completions
embeddings = OpenAIEmbeddings(
    base_url=os.environ["BASE_URL"], api_key="loopback", check_embedding_ctx_length=False
)


async def consult() -> str:
    """A tool that calls the provider where LangChain fires no callback."""
    await embeddings.aembed_query("Well?")
    reply = await sdk.create(model="consultant", messages=[{"role": "user", "content": "Well?"}])
    return reply.choices[0].message.content


daily_handler = LangChainCostHandler(budget_made_on_the_loop, rates=rates, embedding_rate=1e-5)
ends = BudgetMiddleware(daily_handler, on_limit="end", message="That is all for today.")
summaries = SummarizationMiddleware(
    ChatOpenAI(model="summariser", base_url=os.environ["BASE_URL"], api_key="loopback"),
    trigger=("messages", 7),
    keep=("messages", 1),
)
daily = create_agent(model, [search, look_up, consult], middleware=[summaries, ends]).with_config(
    callbacks=[daily_handler]
)


async def block(state):
    time.sleep(0.001)


blocking = StateGraph(MessagesState).add_node(block).add_edge(START, "block").compile()
