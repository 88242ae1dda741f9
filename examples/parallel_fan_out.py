"""64 calls at once, with money for a few. They pass the cap by less than one call."""

import asyncio

from _langchain_model import chat_model
from _options import make_parser, parse_options

from executionkit_integrations import BudgetExceededError, CostTracker
from executionkit_integrations.langchain import LangChainCostHandler


async def ask(model, question):
    try:
        return await model.ainvoke(question)
    except BudgetExceededError:
        return None


async def ask_all(model, questions, handler):
    async with handler:
        return await asyncio.gather(*(ask(model, question) for question in questions))


options = parse_options(make_parser(__doc__, max_cost=0.02))
tracker = CostTracker(name="fan-out", max_cost=options.max_cost)
# "next_call" raises only before a call is sent, so each reply that is paid for is returned.
handler = LangChainCostHandler(tracker, rates=options.rates, stop="next_call")

questions = [f"Give one fact about the number {number}." for number in range(64)]
replies = asyncio.run(ask_all(chat_model(options), questions, handler))

refused = replies.count(None)
print(f"{len(replies) - refused} answered, {refused} refused before they were sent.")
print(tracker)
