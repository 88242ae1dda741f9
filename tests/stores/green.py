"""A program that is loaded and then patched by gevent, as under `gunicorn --preload`.

Twenty greenlets make calls of 0.1 under a cap of 1.
"""

import os
import sys

from langchain_core.language_models import FakeMessagesListChatModel
from langchain_core.messages import AIMessage

from executionkit_integrations import BudgetExceededError, CostTracker
from executionkit_integrations.langchain import LangChainCostHandler

USAGE = {"input_tokens": 10, "output_tokens": 100, "total_tokens": 110}


def ask(company):
    user = company.child("ann", max_cost=1)
    handler = LangChainCostHandler(user, input_rate=0, output_rate=1e-3, stop="next_call")
    model = FakeMessagesListChatModel(responses=[AIMessage("hi", usage_metadata=USAGE)], sleep=0.02)
    try:
        return model.invoke("hi", {"callbacks": [handler]}, max_tokens=100).content
    except BudgetExceededError:
        return "refused"


def main(url, before_the_patch):
    company = None if before_the_patch == "import" else CostTracker(name="acme", store=url)
    if before_the_patch == "call and fork":
        company.charge(0)
        if worker := os.fork():
            sys.exit(os.waitstatus_to_exitcode(os.waitpid(worker, 0)[1]))

    import gevent.monkey

    gevent.monkey.patch_all()
    company = company or CostTracker(name="acme", store=url)
    greenlets = [gevent.spawn(ask, company) for _ in range(20)]
    assert sorted(each.get() for each in greenlets) == ["hi"] * 10 + ["refused"] * 10


if __name__ == "__main__":
    main(*sys.argv[1:])
