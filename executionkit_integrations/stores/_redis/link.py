"""Runs scripts through redis-py, and says in our words why Redis cannot be used."""

import os
import queue
import threading
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, TypeVar

import redis
from redis import exceptions
from redis.backoff import NoBackoff
from redis.client import NEVER_DECODE
from redis.retry import Retry

from ..._values.errors import StoreUnavailableError
from .._errors import newer_format, no_answer, unavailable
from .._forks import between_forks
from .._format import FORMAT_VERSION
from .address import Client, identity_of, identity_of_client, options_of_url
from .scripts import Job, key_of

T = TypeVar("T")

_FAILURES = (redis.RedisError, exceptions.RedisClusterException, OSError)
_SOCKET_TIMEOUT = "it did not answer within the client's socket_timeout. Check it, or raise that"
_AS_BYTES = {NEVER_DECODE: True}  # Replies are binary, whatever the client's `decode_responses`.


class Link:
    """The user's own client, used as it was set up: with its timeouts, retries and routing."""

    def __init__(self, client: Client) -> None:
        self.identity = identity_of_client(client)
        self._silence = _SOCKET_TIMEOUT
        if isinstance(client, redis.Redis) and client.connection:
            # A single connection would be shared with a forked child, which its pool prevents.
            client = redis.Redis(connection_pool=client.connection_pool)
        self._given = client

    def run(self, job: Job) -> Any:
        """The value of the script's reply."""
        while True:
            status, value = self._send(partial(_evaluate, job))
            if status == b"ok":
                return value
            if status == b"declare":
                job.names.extend(map(bytes.decode, value))
            elif status != b"overtaken":  # By another thread's write. The next attempt is newer.
                raise unavailable(self.identity, _objection(job.root, status, value.decode()))

    def run_all(self, jobs: Sequence[Job]) -> Iterator[Any]:
        """Each job's value or error. Those that a shared round trip does not finish run alone."""
        replies = self._send(partial(_evaluate_together, jobs)) if jobs[1:] else [None] * len(jobs)
        for job, reply in zip(jobs, replies, strict=True):
            try:
                yield reply[1] if isinstance(reply, list) and reply[0] == b"ok" else self.run(job)
            except StoreUnavailableError as error:
                yield error

    def scan(self, pattern: str) -> list[str]:
        """The keys that match, on every node."""
        keys = self._send(lambda client: list(client.scan_iter(match=pattern, count=1000)))
        return [key if isinstance(key, str) else key.decode() for key in keys]

    def close(self) -> None:
        """The user's connections are the user's to close."""

    def _send(self, command: Callable[[Client], T]) -> T:
        try:
            with between_forks():
                return self._attempt(command)
        except _FAILURES as cause:
            error = self._explain(cause)
        except Exception as cause:
            if threading.current_thread() is threading.main_thread():
                raise  # It may be a signal handler's, such as a task's time limit.
            # A credential provider can raise anything, and a cost must outlast that too.
            error = unavailable(self.identity, f"its client raised {type(cause).__name__}")
        raise error  # Out here, it has no context that could show a password.

    def _attempt(self, command: Callable[[Client], T]) -> T:
        return command(self._given)

    def _explain(self, cause: Exception) -> StoreUnavailableError:
        if isinstance(cause, redis.sentinel.MasterNotFoundError):
            # redis-py's message shows each Sentinel's settings.
            return unavailable(self.identity, "no Sentinel answered with its primary")
        # A server that does not know a command quotes it, and the command may be AUTH.
        reason, quotes_a_command, _ = str(cause).partition(", with args")
        if isinstance(cause, redis.TimeoutError | TimeoutError):
            reason = self._silence
        elif _is_redirection(cause):
            reason = "it is a node of a cluster. Give its URL, or a redis.RedisCluster"
        elif "used memory > 'maxmemory'" in reason:
            reason = "it is out of memory. Raise its maxmemory"
        error = unavailable(self.identity, reason or type(cause).__name__)
        error.__cause__ = None if quotes_a_command else cause
        return error


class UrlLink(Link):
    """A client of our own in each process. The URL's options go before our defaults."""

    def __init__(self, url: str, timeout: float) -> None:
        options = options_of_url(url)
        self.identity = identity_of(options)
        self._silence = _SOCKET_TIMEOUT if "socket_timeout" in options else no_answer(timeout)
        self._timeout = timeout
        self._url = url
        self._is_cluster = False
        self._clients: dict[object, Client] = {}

    def scan(self, pattern: str) -> list[str]:
        self._is_cluster = self._is_cluster or self._send(_is_cluster_node)
        return super().scan(pattern)

    def close(self) -> None:
        client = self._clients.get(self._client_key())
        if isinstance(client, redis.Redis):
            client.connection_pool.disconnect(inuse_connections=False)
        elif client:
            for node in client.get_nodes():  # type: ignore[no-untyped-call]
                if node.redis_connection:
                    node.redis_connection.connection_pool.disconnect(inuse_connections=False)

    def _attempt(self, command: Callable[[Client], T]) -> T:
        try:
            return command(self._client())
        except _FAILURES as error:
            # A load balancer may have dropped the connections, or they lead to a demoted primary.
            self.close()
            if _is_redirection(error):
                self._is_cluster = True
        return command(self._client())

    def _client(self) -> Client:
        key = self._client_key()
        return self._clients.get(key) or self._clients.setdefault(key, self._new_client())

    def _new_client(self) -> Client:
        seconds = self._timeout / 2  # For each of the two attempts.
        options = {"socket_timeout": seconds, "socket_connect_timeout": seconds, "protocol": 2}
        if not self._is_cluster:
            return redis.Redis.from_url(self._url, **options)
        return redis.RedisCluster.from_url(
            self._url,
            require_full_coverage=False,  # A root needs only its own slot.
            retry=Retry(NoBackoff(), 0),
            # The second attempt must find a new primary. Older releases ignore this option.
            topology_refresh_min_interval=0,
            **options,
        )

    def _client_key(self) -> object:
        # A forked child may have copied a lock while it was held. gevent's patching, which
        # replaces this class, makes earlier sockets unfit too.
        return os.getpid(), queue.SimpleQueue, self._is_cluster


def _evaluate(job: Job, client: Any) -> Any:
    arguments = job.arguments()
    try:
        return client.execute_command("EVALSHA", job.script.digest, *arguments, **_AS_BYTES)
    except exceptions.NoScriptError:
        # Unlike SCRIPT LOAD, this needs only the one node of a cluster that has the keys.
        return client.execute_command("EVAL", job.script.source, *arguments, **_AS_BYTES)


def _evaluate_together(jobs: Sequence[Job], client: Any) -> Any:
    if isinstance(client, redis.RedisCluster):  # Its pipelines take no scripts.
        return [None] * len(jobs)
    pipeline = client.pipeline(transaction=False)
    for job in jobs:
        pipeline.execute_command("EVALSHA", job.script.digest, *job.arguments(), **_AS_BYTES)
    return pipeline.execute(raise_on_error=False)


def _is_cluster_node(client: Any) -> bool:
    # INFO gives the mode too, but an ACL with -@dangerous forbids it.
    greeting = client.execute_command("HELLO", **_AS_BYTES)
    return b"cluster" in (greeting.values() if isinstance(greeting, dict) else greeting)


def _is_redirection(error: Exception) -> bool:
    """Only a node of a cluster answers so. A plain client of redis-py 5 has no class for it."""
    return isinstance(error, exceptions.AskError) or str(error).startswith(("MOVED ", "ASK "))


def _objection(root: str, status: bytes, value: str) -> str:
    if status == b"evicts":
        return (
            f"its maxmemory-policy is {value}, so it may evict totals and give budgets their money "
            "back. Set maxmemory-policy to noeviction, or use another server than your cache"
        )
    if value and int(value) > FORMAT_VERSION:
        return f"under {key_of(root, '*')}, {newer_format(int(value))}"
    return (
        f"the keys {key_of(root, '*')} are not a budget store, or some of them were deleted. They "
        "were left untouched. Use another database or budget name, or to go on with what is left, "
        f"set {key_of(root, 'format')} to {FORMAT_VERSION}"
    )
