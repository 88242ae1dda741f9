"""Our stand-in for a model's `rate_limiter`.

It is the one place where an async call can wait, and the one field that LlamaIndex never
replaces, so it also takes attached handlers into the model's copies and pickles.
"""

import weakref
from collections.abc import Callable, Sequence
from copy import deepcopy
from functools import partial
from typing import Any, Protocol, runtime_checkable

from llama_index.core import MockEmbedding

from ..._meter.handler import Handler
from .. import _spans
from .workers import can_pickle

# By the model's id, as models cannot be hashed. This outlasts a new `rate_limiter`.
_attached: dict[int, tuple[Handler, ...]] = {}


@runtime_checkable
class _Waiter(Protocol):
    """The work on a model's span, which may have put off its start until the gate."""

    def pass_gate(self) -> None: ...

    async def apass_gate(self) -> None: ...


class Gate:
    """Starts a call that has to wait, and then passes it on to the user's own limiter."""

    def __init__(self, limiter: Any, handlers: Sequence[Handler] = ()) -> None:
        self._limiter = limiter
        self._handlers = tuple(handlers)

    def acquire(self, *args: object, **kwargs: object) -> None:
        waiter = self._find_waiter()
        if waiter:
            waiter.pass_gate()
        if self._limiter is not None:
            self._limiter.acquire(*args, **kwargs)

    async def async_acquire(self, *args: object, **kwargs: object) -> None:
        waiter = self._find_waiter()
        if waiter:
            await waiter.apass_gate()
        if self._limiter is not None:
            await self._limiter.async_acquire(*args, **kwargs)

    def _find_waiter(self) -> _Waiter | None:
        span = _spans.current()
        if self._handlers and not any(each.model is not None for each in _spans.outwards(span)):
            self._handlers[-1]._meter.warn(
                "An attached model was called outside any LlamaIndex span, so attach() can "
                "neither count nor cap the call. Make it inside `with handler:`."
            )
        return span.work if span and isinstance(span.work, _Waiter) else None

    def __getattr__(self, name: str) -> object:
        return getattr(vars(self).get("_limiter"), name)

    def __copy__(self) -> "Gate":
        return Gate(self._limiter, self._handlers)

    def __deepcopy__(self, memo: dict[int, object]) -> "Gate":
        return Gate(deepcopy(self._limiter, memo), self._handlers)

    def __reduce__(self) -> tuple[object, ...]:
        # LlamaIndex would leave out a limiter that it cannot pickle, and the handlers with it.
        limiter = self._limiter if can_pickle(self._limiter) else None
        # A pickle names only public objects, so loading one attaches the handlers to a spare
        # model and takes that model's gate.
        model = _ResultOf(partial(MockEmbedding, 1, rate_limiter=limiter))
        for handler in self._handlers:
            model = _ResultOf(handler.attach, model)  # type: ignore[attr-defined]
        return getattr, (model, "rate_limiter")


class _ResultOf:
    """Unpickles as the result of a call."""

    def __init__(self, function: Callable[..., object], *arguments: object) -> None:
        self._call = (function, arguments)

    def __reduce__(self) -> tuple[object, ...]:
        return self._call


def install(model: Any) -> bool:
    """Returns whether the model has a `rate_limiter` to stand in for."""
    if not hasattr(model, "rate_limiter"):
        return False
    if not isinstance(model.rate_limiter, Gate):
        model.rate_limiter = Gate(model.rate_limiter)
    return True


def attach(model: object, handler: Handler) -> None:
    handlers = tuple(dict.fromkeys((*attached_to(model), handler)))
    if id(model) not in _attached:
        weakref.finalize(model, _attached.pop, id(model))
    _attached[id(model)] = handlers
    if not _carry(model, handlers):
        handler._meter.warn(
            f"{type(model).__name__} has no rate_limiter, so attach() covers this model "
            "but not its copies. Attach those too, or use `with handler:`."
        )


def attached_to(model: object) -> Sequence[Handler]:
    gate = getattr(model, "rate_limiter", None)
    carried = gate._handlers if isinstance(gate, Gate) else ()
    handlers = _attached.get(id(model), carried)
    if handlers is not carried:
        _carry(model, handlers)
    return handlers


def _carry(model: Any, handlers: tuple[Handler, ...]) -> bool:
    if not install(model):
        return False
    # A new gate, since a shallow copy of the model may share the old one.
    model.rate_limiter = Gate(model.rate_limiter._limiter, handlers)
    return True
