"""A batch job with a live bar of its budget. It needs: pip install tqdm"""

from _langchain_model import chat_model
from _options import make_parser, parse_options
from tqdm import tqdm

from executionkit_integrations import BudgetExceededError, CostTracker
from executionkit_integrations.langchain import LangChainCostHandler

options = parse_options(make_parser(__doc__, max_cost=0.10))
tracker = CostTracker(name="batch", max_cost=options.max_cost)
model = chat_model(options)
layout = "{l_bar}{bar}| {n:.4g} of {total_fmt} [{elapsed}]"

with tqdm(desc="budget", total=tracker.max_cost, bar_format=layout) as bar:

    def show(call):
        # Calls end on several threads at once.
        with bar.get_lock():
            # The total can pass the cap, where tqdm would drop the bar. It can also fall, when
            # an estimate is corrected.
            bar.update(min(tracker.total_cost, bar.total) - bar.n)

    tracker.subscribe(show)
    with LangChainCostHandler(tracker, rates=options.rates, stop="next_call"):
        questions = [f"Give one fact about the number {number}." for number in range(100)]
        # One goes alone, because LangChain can fail when threads share a model's first call.
        replies = model.batch(questions[:1], return_exceptions=True)
        replies += model.batch(questions[1:], {"max_concurrency": 4}, return_exceptions=True)

for reply in replies:
    if isinstance(reply, Exception) and not isinstance(reply, BudgetExceededError):
        raise reply
refused = sum(isinstance(reply, BudgetExceededError) for reply in replies)
print(f"{len(replies) - refused} answered, {refused} refused before they were sent.")
print(tracker)
