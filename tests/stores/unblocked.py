"""A program in which any blocking call on the event loop raises, as under `langgraph dev`.

It runs in a process of its own, so that the store's driver is first imported in async code.
"""

import asyncio
import os
import sys

from blockbuster import blockbuster_ctx

from executionkit_integrations import BudgetExceededError, CostTracker
from executionkit_integrations.langchain import LangChainCostHandler
from tests.loopback import langchain_models
from tests.stores.calls import RATES


async def serve(url, model):
    for _ in range(2):
        user = CostTracker(name="acme", store=url).child("ann", max_cost=5, per="day")
        config = {"callbacks": [LangChainCostHandler(user, **RATES)]}
        await model.ainvoke("hi", config)
    await user.acredit(1, id="ticket")
    await user.acharge(0.5)
    user.charge(0.5)  # As a callback that cannot await does.
    assert (await user.astatus()).max_cost == 6
    await user.aoverride_cap(0)
    [refusal] = await asyncio.gather(model.ainvoke("hi", config), return_exceptions=True)
    assert isinstance(refusal, BudgetExceededError), refusal


async def main(provider_url, directory, *urls):
    os.chdir(directory)
    model = langchain_models.openai_chat(provider_url, max_tokens=90)
    # What the framework and the client themselves load on first use is not under test.
    await model.ainvoke("hi")
    with blockbuster_ctx():
        for url in urls:
            await serve(url, model)


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
