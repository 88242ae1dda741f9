"""The shortest service there is: one agent on Postgres, and support in another process."""

import subprocess
import sys

from langchain.agents import create_agent

from executionkit_integrations import CostTracker, Rates
from executionkit_integrations.langchain import BudgetMiddleware, LangChainCostHandler
from tests.loopback import langchain_models, runaway

RATES = {"input": 1e-4, "output": 1e-2}
SUPPORT = """
import sys

from executionkit_integrations import CostTracker

company = CostTracker(name="acme", store=sys.argv[1])
company.child("ann").credit(5, id="ticket-7")
company.child("bob").override_cap(0)
print(company.report(by="budget", depth=1, top=20))
"""


def check_build() -> str:
    """Say whether the build is done."""
    return "Still running."


def test_support_gives_one_user_more_and_blocks_another(provider, postgres_url):
    provider.reply = runaway(input_tokens=1000, output_tokens=90)  # At RATES, a call costs 1.
    model, tools, rates = langchain_models.openai_chat(provider), [check_build], Rates(**RATES)
    company = CostTracker(name="acme", max_cost=500, per="month", store=postgres_url)

    def budget(config):
        return company.child(config["configurable"]["user_id"], max_cost=2, per="day")

    message = "You have used today's allowance."
    handler = LangChainCostHandler(budget, rates=rates)
    middleware = BudgetMiddleware(handler, on_limit="end", message=message)
    graph = create_agent(model, tools, middleware=[middleware]).with_config(callbacks=[handler])

    def calls_until_stopped(user):
        before = len(provider.bill)
        state = graph.invoke({"messages": ["Build it."]}, {"configurable": {"user_id": user}})
        assert state["messages"][-1].text == message
        return len(provider.bill) - before

    assert calls_until_stopped("ann") == 2
    report = subprocess.check_output([sys.executable, "-c", SUPPORT, postgres_url], text=True)
    assert ["acme/ann", "2.00"] in [line.split()[:2] for line in report.splitlines()]
    assert [calls_until_stopped(user) for user in ("ann", "bob", "cy")] == [5, 0, 2]
    assert company.total_cost == provider.cost(**RATES) == 9
    company.close()
