"""The service on two real uvicorn workers. Freezing one sends every request to the other."""

import os
import re
import signal
import sqlite3
import subprocess
import sys
import time
from contextlib import closing, contextmanager
from types import SimpleNamespace

import httpx
import pytest

from executionkit_integrations import CostTracker
from tests.loopback import Provider, Reply
from tests.redis_server import free_ports
from tests.stores.helpers import wait_until

REPLY = Reply(text="paid for", input_tokens=1000, output_tokens=90)  # It costs 0.1.
SETTINGS = {"INPUT_RATE": "1e-5", "OUTPUT_RATE": "1e-3", "DAILY_CAP": "0.3", "REQUEST_CAP": "0.15"}


@pytest.fixture(scope="module")
def service(tmp_path_factory, pytestconfig):
    folder, [port] = tmp_path_factory.mktemp("service"), free_ports(1)
    log = folder / "uvicorn.log"
    command = [sys.executable, "-m", "uvicorn", "service:app", "--workers", "2"]
    command += ["--app-dir", pytestconfig.rootpath / "examples", "--port", str(port)]
    command += ["--timeout-worker-healthcheck", "600"]
    with Provider() as provider, log.open("w") as output:
        env = os.environ | SETTINGS | {"BASE_URL": provider.openai_url, "MODEL": "gpt-4o"}
        env["STORE"] = store = f"sqlite:///{folder / 'spend.db'}"
        server = subprocess.Popen(command, env=env, stdout=output, stderr=output)
        try:
            wait_until(lambda: re.search(r"(?s)Traceback|complete.*complete", log.read_text()), 100)
            assert "Traceback" not in log.read_text()
            with httpx.Client(
                base_url=f"http://127.0.0.1:{port}",
                headers={"Connection": "close"},
                timeout=60,
                trust_env=False,
            ) as client:
                yield SimpleNamespace(
                    provider=provider,
                    file=folder / "spend.db",
                    workers=[
                        int(pid) for pid in re.findall(r"server process \[(\d+)", log.read_text())
                    ],
                    budget=CostTracker(name="service", store=store),
                    ask=lambda user: client.stream(
                        "POST", "/chat", headers={"X-User": user}, json={"question": "Why?"}
                    ),
                )
        finally:
            server.terminate()
            server.wait()
    assert "Traceback" not in log.read_text()


@contextmanager
def frozen(service, worker):
    # A worker that is stopped in the middle of a write would keep the store's lock.
    with closing(sqlite3.connect(service.file, timeout=30)) as database:
        database.execute("BEGIN IMMEDIATE")
        os.kill(worker, signal.SIGSTOP)
        time.sleep(0.1)
    try:
        yield
    finally:
        os.kill(worker, signal.SIGCONT)


def answer(service, user):
    with service.ask(user) as response:
        response.read()
    return response


@pytest.mark.matrix
def test_both_workers_keep_one_daily_cap_and_say_when_to_retry(service):
    provider, (first, second) = service.provider, service.workers
    provider.reply, sent_before = REPLY, len(provider.requests)
    for other in (first, second, first):
        with frozen(service, other):
            assert answer(service, "ann").text.startswith(REPLY.text)

    for other in (first, second):
        with frozen(service, other):
            refused = answer(service, "ann")
        assert refused.status_code == 429
        until_midnight = 86400 - time.time() % 86400
        assert until_midnight <= int(refused.headers["Retry-After"]) < until_midnight + 60
    assert len(provider.requests) == sent_before + 3
    assert service.budget.child("ann").total_cost == 0.3
    assert answer(service, "bob").text == REPLY.text


@pytest.mark.matrix
def test_the_reply_streams_and_is_cut_at_the_requests_cap(service):
    provider = service.provider
    provider.reply = Reply(input_tokens=10, output_tokens=1000)
    with provider.hold(after_chunks=5), service.ask("cy") as response:
        pieces = response.iter_text()
        text = next(pieces)
        assert (response.status_code, provider.in_flight) == (200, 1)
        provider.release()
        text += "".join(pieces)
    provider.wait_idle()
    assert text.endswith("[The spending cap was reached.]")
    assert len(text.split()) < 160
    user = service.budget.child("cy")
    wait_until(lambda: user.reserved == 0)
    assert 0.15 <= user.total_cost < 0.152

    provider.reply = REPLY
    assert answer(service, "cy").text == REPLY.text


@pytest.mark.matrix
def test_a_client_that_leaves_half_way_is_charged_and_holds_nothing(service):
    provider, user = service.provider, service.budget.child("dee")
    provider.reply = Reply(input_tokens=10, output_tokens=100)
    with provider.hold(after_chunks=5):
        with service.ask("dee") as response:
            next(response.iter_text())
        wait_until(lambda: user.reserved == 0)
        provider.wait_idle()
    assert 0 < user.total_cost == user.estimated_part
