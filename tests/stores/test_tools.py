import pytest
from langchain_core.tools import tool

from executionkit_integrations import BudgetExceededError, CostTracker
from executionkit_integrations._tracker import writer
from executionkit_integrations.langchain import LangChainCostHandler
from tests.stores.calls import RATES
from tests.stores.outages import sqlite_locked


@tool
def search() -> str:
    """Search."""
    return "found"


def test_a_cost_that_has_yet_to_land_refuses_a_tool(tmp_path, monkeypatch):
    monkeypatch.setattr(writer, "RETRY_SECONDS", 600)
    path = tmp_path / "spend.db"
    tracker = CostTracker(max_cost=1, store=f"sqlite:///{path}", store_timeout=0.3)
    config = {"callbacks": [LangChainCostHandler(tracker, **RATES)]}
    tracker.charge(0.5)
    assert search.invoke({}, config) == "found"

    with sqlite_locked(path):
        tracker.charge(0.5)
    with pytest.raises(BudgetExceededError, match="'search' was not run"):
        search.invoke({}, config)
