"""A real `langgraph dev` on loopback, which fails any run that blocks its event loop."""

import os
import subprocess
import sys
import time
from contextlib import contextmanager

import httpx

from tests.redis_server import free_ports

START_SECONDS = 100

# The server gets no other variable of ours, so no key or endpoint turns on tracing or metrics.
INHERITED = ("PATH", "PYTHONPATH")
NO_OUTSIDE_CALLS = {
    "LANGGRAPH_CLI_NO_ANALYTICS": "1",
    "LANGGRAPH_NO_VERSION_CHECK": "true",
    "LANGSMITH_TRACING": "false",
}


@contextmanager
def langgraph_dev(folder, variables):
    """Serve the folder's langgraph.json, and give the server's URL. It logs to server.log there."""
    [port] = free_ports(1)
    url, log = f"http://127.0.0.1:{port}", folder / "server.log"
    command = [sys.executable, "-m", "langgraph_cli", "dev", "--no-browser", "--no-reload"]
    command += ["--host", "127.0.0.1", "--port", str(port), "--n-jobs-per-worker", "10"]
    inherited = {name: os.environ[name] for name in INHERITED if name in os.environ}
    env = inherited | NO_OUTSIDE_CALLS | variables
    with log.open("w") as output:
        server = subprocess.Popen(command, cwd=folder, env=env, stdout=output, stderr=output)
    try:
        deadline = time.monotonic() + START_SECONDS
        while not _is_up(url):
            assert server.poll() is None, log.read_text()
            assert time.monotonic() < deadline, log.read_text()
            time.sleep(0.1)
        yield url
    finally:
        server.kill()
        server.wait()


def _is_up(url):
    try:
        return httpx.get(f"{url}/ok", trust_env=False).is_success
    except httpx.TransportError:
        return False
