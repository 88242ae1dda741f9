"""One agent, served to many users, each of whom spends the credit that they have paid for."""

import os

from langchain.agents import create_agent
from langchain_core.runnables import RunnableConfig
from langchain_openai import ChatOpenAI

from executionkit_integrations import CostTracker, Rates
from executionkit_integrations.langchain import BudgetMiddleware, LangChainCostHandler

shop = CostTracker(name="shop", store=os.environ["STORE"])
rates = Rates(
    input=os.environ["INPUT_RATE"],
    output=os.environ["OUTPUT_RATE"],
    cache_read=os.environ.get("CACHE_READ_RATE"),
)
model = ChatOpenAI(
    base_url=os.environ["BASE_URL"],
    model=os.environ["MODEL"],
    api_key=os.environ.get("OPENAI_API_KEY", "none"),
    max_tokens=1000,
)


def budget(config: RunnableConfig) -> CostTracker:
    # A client can name any user here. With the server's authentication on, take the user from
    # "langgraph_auth_user_id" instead.
    user = config["configurable"]["user_id"]
    # With a cap of 0 that never renews, a user can spend their credits and no more.
    return shop.child(user, max_cost=0)


def count_words(text: str) -> int:
    """Count the words in a text."""
    return len(text.split())


handler = LangChainCostHandler(budget, rates=rates)
middleware = BudgetMiddleware(handler, on_limit="end", message="You have no credit left.")
graph = create_agent(model, [count_words], middleware=[middleware]).with_config(callbacks=[handler])
