"""What the adapters' wraps of a framework's methods have in common."""

from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from .._tracker.waits import Wait, Work
from .following import AsyncFollowed, Follower
from .patching import Patch, argument


@dataclass(slots=True)
class Wrapped:
    """One call of a wrapped method. A wrap may change it before it proceeds."""

    name: str
    method: Any
    instance: Any
    args: Any
    kwargs: Any

    def proceed(self) -> Any:
        return self.method(*self.args, **self.kwargs)

    async def open_stream(self) -> Any:
        """As `proceed`, for a method that gives an async stream without being awaited."""
        return self.proceed()

    def argument(self, place: int, name: str) -> Any:
        return argument(self.args, self.kwargs, place, name)


def around(
    owners: Iterable[tuple[str, str]], wrap: Callable[[Wrapped], Any], *names: str, **options: Any
) -> list[Patch]:
    """The patches that put one wrap around these methods of each module's class."""

    def wrapper_of(name: str) -> Callable[..., Any]:
        return lambda *call: wrap(Wrapped(name, *call))

    return [Patch(*owner, name, wrapper_of(name), **options) for owner in owners for name in names]


def result_of(blocking: Callable[[], Any], awaiting: Callable[[], Any] | None = None) -> Work[Any]:
    """Work that calls a function. Under `run_async` it awaits `awaiting`, by default the same."""
    results = []

    async def wait() -> None:
        results.append(await (awaiting or blocking)())

    yield Wait(lambda: results.append(blocking()), wait)
    return results.pop()


def at_the_first_read(start: Callable[[], Iterator[Any]]) -> Iterator[Any]:
    """A framework's generator does nothing until it is read, and so neither may its wrap."""
    yield from start()


def at_the_first_async_read(start: Callable[[], Awaitable[Any]]) -> AsyncIterator[Any]:
    return AsyncFollowed(None, Follower(), start)
