"""Fixtures and rules for all the tests."""

import os

import pytest
from hypothesis import HealthCheck, settings

from tests.loopback import Provider

# These run in an environment of their own, where they are named on the command line.
collect_ignore = ["llama_index_anthropic"]

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    max_examples=50,
    suppress_health_check=[HealthCheck.too_slow],
)
settings.load_profile("seeded")


@pytest.fixture
def provider():
    with Provider() as provider:
        yield provider


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_makereport():
    return _fail_if_skipped_in_ci((yield))


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_make_collect_report():
    return _fail_if_skipped_in_ci((yield))


def _fail_if_skipped_in_ci(report):
    """CI has every server and data set, so there a skip or an xfail hides a fault."""
    if report.skipped and os.environ.get("CI"):
        reason = vars(report).pop("wasxfail", None)
        report.outcome = "failed"
        report.longrepr = f"Skipped in CI: {report.longrepr[2] if reason is None else reason}"
    return report
