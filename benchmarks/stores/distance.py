"""A store that is far away, behind a proxy in another process that delays each packet.

300 async calls at once
    Each awaits its start, lasts 0.5 s and awaits its end, under one root with a cap for each
    user. Far, a round trip takes 20 ms more. Near, the same proxy adds no delay. The two
    alternate, after one round each that opens the connections.

Round trips
    How often the client speaks on a connection after the server has, over calls made one by one.
"""

import asyncio
import multiprocessing
import statistics
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from multiprocessing.sharedctypes import Synchronized
from urllib.parse import urlsplit

from benchmarks.core_calls import USAGE, make_call, new_call
from benchmarks.timing import repeated, wall_seconds
from executionkit_integrations import CostTracker

CALLS_AT_ONCE, CALL_SECONDS, ROUND_TRIP_SECONDS = 300, 0.5, 0.02
ROUNDS, COUNTED_CALLS = 5, 200
CAP = 10**6


def measure(url: str) -> dict[str, str]:
    with _proxy(url, ROUND_TRIP_SECONDS) as (far_url, _), _proxy(url, 0) as (near_url, trips):
        far, near = (
            CostTracker(name="distance", max_cost=CAP, store=each) for each in (far_url, near_url)
        )
        rounds = [(_seconds_for_all(far), _seconds_for_all(near)) for _ in range(1 + ROUNDS)][1:]
        before = trips.value
        repeated(lambda: make_call(near.child("ann", max_cost=CAP)), COUNTED_CALLS)()
        each_call = (trips.value - before) / COUNTED_CALLS
        far.close()
        near.close()
    ratio = statistics.median(far_time / near_time for far_time, near_time in rounds)
    return {
        "Round trips for one call": f"{each_call:g}",
        f"{CALLS_AT_ONCE} async calls at once, 20 ms away against near by": f"{ratio:.2f}x",
    }


def _seconds_for_all(company: CostTracker) -> float:
    async def call_as(user: int) -> None:
        call = new_call(company.child(str(user), max_cost=CAP))
        await call.astart()
        await asyncio.sleep(CALL_SECONDS)
        await call.aend(USAGE)

    async def call_as_all() -> None:
        await asyncio.gather(*map(call_as, range(CALLS_AT_ONCE)))

    return wall_seconds(lambda: asyncio.run(call_as_all()))


@contextmanager
def _proxy(url: str, round_trip_seconds: float) -> Iterator[tuple[str, Synchronized]]:
    """Gives the store's URL through the proxy, and its count of round trips."""
    context = multiprocessing.get_context("spawn")
    ports, trips, upstream = context.Queue(), context.Value("q"), urlsplit(url).port
    arguments = (upstream, round_trip_seconds / 2, ports, trips)
    process = context.Process(target=_serve, args=arguments, daemon=True)
    process.start()
    try:
        yield url.replace(f":{upstream}", f":{ports.get(timeout=60)}"), trips
    finally:
        process.kill()
        process.join()


def _serve(upstream: int, delay: float, ports: multiprocessing.Queue, trips: Synchronized) -> None:
    async def connect(from_client: asyncio.StreamReader, to_client: asyncio.StreamWriter) -> None:
        from_server, to_server = await asyncio.open_connection("127.0.0.1", upstream)
        loop, last_speaker = asyncio.get_running_loop(), from_server

        async def relay(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
            nonlocal last_speaker
            with suppress(ConnectionError):
                while data := await reader.read(1 << 20):
                    if reader is from_client and last_speaker is from_server:
                        trips.value += 1
                    last_speaker = reader
                    loop.call_later(delay, writer.write, data)
            loop.call_later(delay, writer.close)

        await asyncio.gather(relay(from_client, to_server), relay(from_server, to_client))

    async def listen() -> None:
        server = await asyncio.start_server(connect, "127.0.0.1", 0)
        ports.put(server.sockets[0].getsockname()[1])
        await server.serve_forever()

    asyncio.run(listen())
