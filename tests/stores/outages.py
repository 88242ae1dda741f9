"""Real ways for a store to fail. Each is a block during which it does."""

import resource
import sqlite3
from contextlib import closing, contextmanager
from unittest import mock

from executionkit_integrations import CallUsage, CostTracker
from executionkit_integrations._meter.handler import Metered
from executionkit_integrations._meter.request import Request
from executionkit_integrations._meter.scope import Scope
from executionkit_integrations._providers.estimate import Content
from executionkit_integrations._tracker import writer
from executionkit_integrations._values.usage import Reply
from tests.core.calls import Call


@contextmanager
def sqlite_locked(path):
    with closing(sqlite3.connect(path, timeout=60)) as other:
        other.execute("BEGIN IMMEDIATE")
        yield


@contextmanager
def sqlite_full(path):
    """No file of this process can grow past the log's present size."""
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    size = path.with_name(f"{path.name}-wal").stat().st_size
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        # An import in this block would leave a cut-off .pyc file for later processes to trip on.
        with mock.patch("sys.dont_write_bytecode", True):
            yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


@contextmanager
def server_down(server):
    server.kill()
    try:
        yield
    finally:
        server.start()


@contextmanager
def redis_full(server):
    server.command("CONFIG", "SET", "maxmemory", "1")
    try:
        yield
    finally:
        server.command("CONFIG", "SET", "maxmemory", "0")


@contextmanager
def server_hanging(server):
    server.freeze()
    try:
        yield
    finally:
        server.thaw()


OUTAGES = {
    "sqlite locked": sqlite_locked,
    "sqlite full": sqlite_full,
    "redis down": server_down,
    "redis full": redis_full,
    "redis hanging": server_hanging,
    "postgres down": server_down,
    "postgres hanging": server_hanging,
}


def place_of(store, request):
    """The URL of a store of the test's own, and the file or the server that an outage takes."""
    if store == "sqlite":
        path = request.getfixturevalue("tmp_path") / "spend.db"
        return f"sqlite:///{path}", path
    server = request.getfixturevalue("server" if store == "redis" else "postgres_server")
    if store == "postgres":  # On a busy machine, making the tables outlasts a short timeout.
        CostTracker(store=server.url, store_timeout=60).status()
    return server.url, server


def leave_a_call_open(url):
    """For a process of its own. Like an unread stream, the result ends its call when dropped."""
    tracker = CostTracker(store=url)
    meter = Metered(tracker, input_rate=1e-3, output_rate=0)._meter
    call = Call(Request("model", Content(["Hello"], 1), 100), Scope((meter,)))
    call.start()
    tracker.close()
    return type("Stream", (), {"__del__": lambda _: call.end(Reply(CallUsage(3000, 0)))})()


def owe_a_charge(path):
    """For a process of its own: spend 3, of which 2 are not stored and not retried in time."""
    writer.RETRY_SECONDS = 600
    tracker = CostTracker(store=f"sqlite:///{path}", store_timeout=0.3)
    tracker.charge(1)
    with sqlite_locked(path):
        tracker.charge(2)
