"""Fixtures and rules for all the tests."""

import asyncio
import gc
import os
import sys
from importlib.metadata import distributions
from pathlib import Path

import certifi
import pytest
from hypothesis import HealthCheck, settings

from executionkit_integrations._meter import history
from executionkit_integrations._tracker.waits import Bell
from executionkit_integrations._wire import outgoing
from tests.loopback import Provider
from tests.sampling import mark_matrices
from tests.store_urls import (  # noqa: F401 (importing a fixture registers it)
    _spare_postgres,
    pgbouncer_url,
    postgres_database,
    postgres_server,
    postgres_url,
    redis_url,
    shared_postgres,
    shared_redis,
    shared_url,
    sqlite_url,
    store_url,
)

# These run in environments of their own, where they are named on the command line.
collect_ignore = ["llama_index_anthropic", "neighbours"]

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    max_examples=50,
    suppress_health_check=[HealthCheck.too_slow],
)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def _one_trusted_certificate(tmp_path_factory):
    """Each HTTP client would take 25 ms or more to load certificates that loopback never needs."""
    first, end, _ = certifi.contents().partition("-----END CERTIFICATE-----\n")
    path = tmp_path_factory.getbasetemp() / "certificate.pem"
    path.write_text(first + end)
    with pytest.MonkeyPatch.context() as patch:
        if not os.environ.get("REAL_MODEL_URL", "").startswith("https:"):
            patch.setenv("SSL_CERT_FILE", str(path))
        yield


@pytest.fixture(autouse=True)
def _nothing_is_remembered():
    """A process remembers its models' replies and its servers' habits, and tests reuse both."""
    history.forget_all()
    outgoing._rejecting_stream_usage.clear()


@pytest.fixture
def provider():
    with Provider() as provider:
        yield provider


@pytest.fixture
def loop_waits(monkeypatch):
    """The seconds for which each blocking wait on an event loop was allowed to last."""
    waits, listen = [], Bell.listen

    def listen_and_note(bell, seconds):
        if asyncio._get_running_loop():
            waits.append(seconds)
        listen(bell, seconds)

    monkeypatch.setattr(Bell, "listen", listen_and_note)
    return waits


@pytest.hookimpl(tryfirst=True)  # Before `-m` selects by marker.
def pytest_collection_modifyitems(config, items):
    elsewhere = _markers_for_other_environments()
    deselected = {item for item in items if any(map(item.get_closest_marker, elsewhere))}
    config.hook.pytest_deselected(items=list(deselected))
    items[:] = [item for item in items if item not in deselected]
    mark_matrices(items)

    if not os.environ.get("REAL_MODEL_URL"):
        skip = pytest.mark.skip(reason="Set REAL_MODEL_URL to the root of a llama.cpp server.")
        for item in items:
            if item.path.is_relative_to(Path(__file__).parent / "real_model"):
                item.add_marker(skip)


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Spares the garbage collector the frameworks' classes, while they are imported and after."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


def _markers_for_other_environments():
    """Tests with these markers cannot run here. Another nox session runs them."""
    markers = []
    if sys.version_info < (3, 11, 9) or (3, 12) <= sys.version_info < (3, 12, 3):
        markers.append("executionkit_patterns")
    if not any(distributions(name="llama-index-llms-anthropic")):
        markers.append("llama_index_anthropic")
    return markers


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
