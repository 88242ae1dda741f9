"""Commands to Redis that end by a deadline.

redis-py's clients retry with a fresh timeout each time, so they cannot promise that. We use its
connections directly, which leaves finding the right node of a cluster to us.
"""

import os
import re
import time
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from queue import Empty, SimpleQueue
from typing import Any

import redis
from redis import exceptions

from .._values.errors import StoreUnavailableError
from ._records import FORMAT_VERSION
from ._redis_scripts import key_prefix, plain_command, script_command
from ._redis_settings import Address, Settings
from ._threads import start_daemon

_MAX_CONNECTIONS = 64
_MAX_ROUTES = 4096
_RESENDS = 2
_PAUSE = 0.02
# Load balancers and NATs drop idle connections in silence, and using one costs a whole timeout.
_IDLE_SECONDS = 60.0
_ASKING = plain_command("ASKING")

# Older releases of redis-py leave these as plain errors that start with their code.
_CODES = {
    exceptions.NoScriptError: "NOSCRIPT",
    exceptions.MovedError: "MOVED",
    exceptions.AskError: "ASK",
    exceptions.TryAgainError: "TRYAGAIN",
    exceptions.ClusterDownError: "CLUSTERDOWN",
    exceptions.MasterDownError: "MASTERDOWN",
    exceptions.ReadOnlyError: "READONLY",
    exceptions.BusyLoadingError: "LOADING",
    exceptions.OutOfMemoryError: "OOM",
}
# Before Redis 7, a script wraps the error of a command that it calls.
_WRAPPED_CODE = re.compile(r"Error running script .*: -([A-Z]+) ")

_Idle = list[tuple[Any, float]]  # Connections and when each was last used, the latest last.


class Link:
    """Connections to one Redis, cluster or Sentinel service, for any number of threads."""

    def __init__(self, settings: Settings, timeout: float) -> None:
        self.settings = settings
        self.timeout = timeout
        self._sentinels = [Link(each, timeout) for each in settings.sentinels]
        self._nodes = [] if self._sentinels else list(settings.nodes)
        self._routes: dict[str, Address] = {}
        self._idle: dict[Address, _Idle]
        self._start_afresh()

    def deadline(self) -> float:
        return time.monotonic() + self.timeout

    def script(
        self, script: str, root: str, keys: tuple[str, ...], *arguments: str, deadline: float
    ) -> Any:
        """Run a script on the node that has this tree. It may be sent more than once."""
        return self._send(partial(script_command, script, root, keys, arguments), root, deadline)

    def command(self, *words: str, node: Address | None = None, deadline: float = 0) -> Any:
        packed = plain_command(*words)
        return self._send(lambda loaded: packed, "", deadline or self.deadline(), node)

    def primaries(self) -> list[Address | None]:
        """The nodes that hold keys. None stands for the only one."""
        if b"cluster_enabled:1" not in self.command("INFO", "cluster"):
            return [None]
        ranges = self.command("CLUSTER", "SLOTS")
        asked = self._nodes[0][0]
        owners = {((owner[0] or b"").decode() or asked, owner[1]) for _, _, owner, *_ in ranges}
        return [self._remapped(owner) for owner in owners]

    def close(self) -> None:
        idle, self._idle = self._idle, {}
        for connections in list(idle.values()):
            _disconnect_all(connections)

    def _start_afresh(self) -> None:
        permits: SimpleQueue[None] = SimpleQueue()
        for _ in range(_MAX_CONNECTIONS):
            permits.put(None)
        self._permits = permits
        self._idle = {}
        self._pid = os.getpid()

    def _send(
        self, pack: Callable[..., bytes], root: str, deadline: float, only: Address | None = None
    ) -> Any:
        loaded, failures = True, 0
        detour: Address | None = None
        while True:
            node = None
            try:
                node = only or detour or self._routes.get(root) or self._first_node(deadline)
                return self._exchange(node, pack(loaded=loaded), bool(detour), deadline)
            except (redis.RedisError, OSError) as error:
                cause = error
            code = _code_of(cause)
            if time.monotonic() >= deadline:
                self._give_up_on(node, root)
                break
            if code == "NOSCRIPT" and loaded:
                loaded = False
            elif code in ("MOVED", "ASK") and node:
                detour = self._follow(code, str(cause), node, root)
            elif code in ("TRYAGAIN", "LOADING", "BUSY"):
                detour = None
                time.sleep(_PAUSE)
            elif _is_lost(cause) or code in ("CLUSTERDOWN", "MASTERDOWN", "READONLY"):
                # An idle connection may have gone stale, or another node may have taken over.
                self._give_up_on(node, root)
                detour, failures = None, failures + 1
                if failures > _RESENDS + len(self._nodes):
                    break
            else:
                break
        raise self._unavailable(code, cause, root)

    def _exchange(self, node: Address, packed: bytes, asking: bool, deadline: float) -> Any:
        if self._pid != os.getpid():
            self._start_afresh()
        permits = self._permits
        try:
            permits.get(timeout=max(deadline - time.monotonic(), 0))
        except Empty:
            raise redis.TimeoutError from None
        try:
            connection = self._reuse(node) or self._connect(node, deadline)
            try:
                if asking:
                    self._ask(connection, _ASKING, deadline)
                reply = self._ask(connection, packed, deadline)
            except BaseException as error:
                # After anything but an error reply, the next reply could be this command's.
                if isinstance(error, redis.ResponseError):
                    self._keep(node, connection)
                else:
                    connection.disconnect()
                raise
            self._keep(node, connection)
            return reply
        finally:
            permits.put(None)

    def _keep(self, node: Address, connection: Any) -> None:
        self._idle.setdefault(node, []).append((connection, time.monotonic()))

    def _reuse(self, node: Address) -> Any:
        try:
            while True:
                connection, used_at = self._idle[node].pop()
                if time.monotonic() - used_at < _IDLE_SECONDS:
                    return connection
                connection.disconnect()
        except (KeyError, IndexError):
            return None

    def _ask(self, connection: Any, packed: bytes, deadline: float) -> Any:
        connection.send_packed_command((packed,), False)
        # The socket's own timeout is the whole of ours, so it will do if little has been used.
        left = deadline - time.monotonic()
        if left < 0.98 * self.timeout and not connection.can_read(max(left, 0)):
            raise redis.TimeoutError
        return connection.read_response()

    def _connect(self, node: Address, deadline: float) -> Any:
        """Connect in a thread: name lookups and credential providers take no timeout."""
        connection = self.settings.connection(node, self.timeout)
        connected: Future[None] = Future()

        def connect() -> None:
            try:
                connection.connect()
            except redis.RedisError as error:
                connected.set_exception(error)
            except Exception as error:
                connected.set_exception(redis.ConnectionError(f"{type(error).__name__}: {error}"))
            else:
                connected.set_result(None)

        if not start_daemon("cost-connect", connect):
            connect()
        connected.result(max(deadline - time.monotonic(), 0))
        return connection

    def _first_node(self, deadline: float) -> Address:
        if nodes := self._nodes:
            return nodes[0]
        service = self.settings.nodes[0][0]
        for position, sentinel in enumerate(self._sentinels):
            share = (deadline - time.monotonic()) / (len(self._sentinels) - position + 1)
            try:
                found = sentinel.command(
                    "SENTINEL",
                    "GET-MASTER-ADDR-BY-NAME",
                    service,
                    deadline=time.monotonic() + share,
                )
            except StoreUnavailableError:
                continue
            if found:
                self._nodes = nodes = [(found[0].decode(), int(found[1]))]
                return nodes[0]
        raise redis.ConnectionError(f"no Sentinel knows the primary of {service!r}")

    def _follow(self, code: str, message: str, asked: Address, root: str) -> Address | None:
        """Note where a cluster has moved a tree. A move still under way gives a detour."""
        host, _, port = message.rpartition(" ")[2].rpartition(":")
        node = self._remapped((host or asked[0], int(port)))
        if code == "ASK":
            return node
        if len(self._routes) >= _MAX_ROUTES:
            self._routes.clear()
        self._routes[root] = node
        if node not in self._nodes:
            self._nodes = [*self._nodes, node]
        return None

    def _remapped(self, node: Address) -> Address:
        return self.settings.remap(node) if self.settings.remap else node

    def _give_up_on(self, node: Address | None, root: str) -> None:
        if node:
            self._routes.pop(root, None)
            others = [each for each in self._nodes if each != node]
            self._nodes = [] if self._sentinels else [*others, node]
            _disconnect_all(self._idle.pop(node, []))

    def _unavailable(self, code: str, cause: Exception, root: str) -> StoreUnavailableError:
        detail = str(cause).rstrip(".")
        if code == "FORMAT":
            reason = _format_problem(detail.partition(" ")[2], root)
        elif code == "OOM":
            reason = "it is out of memory. Raise its maxmemory"
        elif isinstance(cause, redis.TimeoutError | TimeoutError):
            reason = f"it did not answer in {self.timeout:g} s. Check it, or raise store_timeout"
        elif "args beginning with" in detail:
            # A server that does not know a command quotes it, and the command may be AUTH.
            reason, cause = detail.partition(", with args")[0], redis.ResponseError()
        elif any(password in detail for password in self.settings.passwords()):
            reason, cause = type(cause).__name__, redis.RedisError()
        else:
            reason = detail
        error = StoreUnavailableError(
            f"The store {self.settings.identity} cannot be used: {reason}."
        )
        if cause.__traceback__:
            error.__cause__ = cause
        return error


def _code_of(error: Exception) -> str:
    if wrapped := _WRAPPED_CODE.match(str(error)):
        return wrapped[1]
    return _CODES.get(type(error)) or str(error).partition(" ")[0]


def _is_lost(error: Exception) -> bool:
    """Whether another connection, or another node, might do better."""
    if isinstance(error, redis.AuthenticationError):
        return False
    return isinstance(error, redis.ConnectionError | redis.TimeoutError | OSError)


def _disconnect_all(connections: _Idle) -> None:
    # Popping keeps a connection from a thread that is taking one at the same moment.
    with suppress(IndexError):
        while True:
            connections.pop()[0].disconnect()


def _format_problem(found: str, root: str) -> str:
    keys = f"{key_prefix(root)}*"
    if found.isdigit() and int(found) > FORMAT_VERSION:
        return (
            f"the keys {keys} have format {found}, which is newer than format {FORMAT_VERSION}, "
            "which this release reads. They were left untouched. Upgrade executionkit-integrations"
        )
    return (
        f"the keys {keys} are not a budget store, or some were evicted. They were left untouched. "
        "Use another database or budget name, or delete them"
    )
