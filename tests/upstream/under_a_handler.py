"""A pytest plugin that runs each of langchain-core's own tests inside `with handler:`.

`nox -s langchain_core_tests` loads it. A test that passes without it must pass with it.
"""

import pytest

from executionkit_integrations import CostTracker
from executionkit_integrations.langchain import LangChainCostHandler

# By the end of its id, each test that may fail, and the reason. Listed for langchain-core 1.9.8.
KNOWN_FAILURES = {
    "test_config.py::test_merge_config_callbacks": (
        "It counts a run's handlers, and a `with` block adds one."
    ),
    "test_base.py::test_trace_pdfs": (
        "It makes every warning an error, and its model gives no usage, so the handler warns."
    ),
    "test_benchmark.py::test_benchmark_model": (
        "It allows 1 ms for a call to an instant model, which leaves little for the handler."
    ),
    "test_uuid_utils.py::test_uuid7": (
        "It also fails with no handler: the newest uuid-utils has no `timestamp` keyword."
    ),
}

tracker = CostTracker(max_cost=1_000_000)


def pytest_collection_modifyitems(items):
    for item in items:
        # Most of these tests' fake models report no usage, so the handler warns of estimates.
        item.add_marker(pytest.mark.filterwarnings("ignore::executionkit_integrations.CostWarning"))
        for name, reason in KNOWN_FAILURES.items():
            if item.nodeid.endswith(name):
                item.add_marker(pytest.mark.xfail(reason=reason, strict=False))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol():
    # The block opens before the fixtures, because an async test's loop copies their context.
    with LangChainCostHandler(tracker, input_rate=1e-6, output_rate=1e-6):
        return (yield)


def pytest_sessionfinish(session):
    if not tracker.usage.llm_calls:
        session.exitstatus = pytest.ExitCode.TESTS_FAILED


def pytest_terminal_summary(terminalreporter):
    terminalreporter.write_line(f"The handler counted {tracker.usage.llm_calls:,} model calls.")
