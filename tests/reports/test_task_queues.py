"""Our errors, as a task's caller gets them back from Celery's result backend."""

from datetime import datetime
from uuid import uuid4

import pytest
from celery import Celery

from executionkit_integrations import BudgetExceededError, CostTracker
from executionkit_integrations.langchain import LangChainCostHandler
from tests.loopback import langchain_models


@pytest.fixture(params=["charge", "model call"])
def error(request, provider):
    """A model call's error is of a subclass that is also LangChain's."""
    tracker = CostTracker(name="acme", max_cost=1, per="month")
    with pytest.raises(BudgetExceededError) as caught:
        tracker.charge(1.5)
    if request.param == "model call":
        handler = LangChainCostHandler(tracker, input_rate=1e-6, output_rate=1e-6)
        with pytest.raises(BudgetExceededError) as caught:
            langchain_models.openai_chat(provider, callbacks=[handler]).invoke("Hello")
    return caught.value


def through_celery(error, serializer):
    app = Celery(backend="cache+memory://", set_as_current=False)
    app.conf.update(result_serializer=serializer, result_accept_content=[serializer])
    task_id = str(uuid4())
    app.backend.mark_as_failure(task_id, error)
    with pytest.raises(BudgetExceededError) as caught:
        app.AsyncResult(task_id).get(timeout=10)
    assert caught.value is not error
    assert (type(caught.value), str(caught.value)) == (BudgetExceededError, str(error))
    return caught.value


def test_json_results_keep_the_message_and_claim_no_figures(error):
    rebuilt = through_celery(error, "json")
    assert (rebuilt.budget, rebuilt.max_cost, rebuilt.spent, rebuilt.resets_at) == (None,) * 4


def test_pickled_results_keep_the_figures(error):
    rebuilt = through_celery(error, "pickle")
    assert (rebuilt.budget, rebuilt.max_cost, rebuilt.spent) == ("acme", 1, 1.5)
    assert isinstance(rebuilt.resets_at, datetime)
