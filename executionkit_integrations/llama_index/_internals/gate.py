"""Our stand-in for a model's `rate_limiter`.

It is the one place where an async call can wait, and the one field that LlamaIndex never
replaces, so it also takes attached handlers into the model's copies and pickles.
"""

import weakref
from collections.abc import Sequence
from copy import deepcopy
from typing import Any

from ..._meter.handler import Handler
from .. import _spans
from .workers import can_pickle

# By the model's id, as models cannot be hashed. This outlasts a new `rate_limiter`.
_attached: dict[int, tuple[Handler, ...]] = {}


class Gate:
    """Does nothing of its own unless the call at hand has been told to wait."""

    def __init__(self, limiter: Any, handlers: Sequence[Handler] = ()) -> None:
        self._limiter = limiter
        self._handlers = tuple(handlers)

    def acquire(self, *args: Any, **kwargs: Any) -> None:
        if waiting := _waiting():
            waiting.start()
        if self._limiter is not None:
            self._limiter.acquire(*args, **kwargs)

    async def async_acquire(self, *args: Any, **kwargs: Any) -> None:
        if waiting := _waiting():
            await waiting.astart()
        if self._limiter is not None:
            await self._limiter.async_acquire(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("_limiter"), name)

    def __deepcopy__(self, memo: dict[int, Any]) -> "Gate":
        return Gate(deepcopy(self._limiter, memo), self._handlers)

    def __reduce__(self) -> tuple[Any, ...]:
        # LlamaIndex would leave out a limiter that it cannot pickle, and the handlers with it.
        return Gate, (self._limiter if can_pickle(self._limiter) else None, self._handlers)


def install(model: Any) -> None:
    if type(model.rate_limiter) is not Gate:
        model.rate_limiter = Gate(model.rate_limiter)


def attach(model: Any, handler: Handler) -> None:
    handlers = tuple(dict.fromkeys((*attached_to(model), handler)))
    if id(model) not in _attached:
        weakref.finalize(model, _attached.pop, id(model))
    _attached[id(model)] = handlers
    _carry(model, handlers)


def attached_to(model: Any) -> Sequence[Handler]:
    gate = getattr(model, "rate_limiter", None)
    carried = gate._handlers if type(gate) is Gate else ()
    handlers = _attached.get(id(model), carried)
    if handlers is not carried:
        _carry(model, handlers)
    return handlers


def _carry(model: Any, handlers: tuple[Handler, ...]) -> None:
    # A new gate, since a shallow copy of the model may share the old one.
    limiter = getattr(model, "rate_limiter", None)
    model.rate_limiter = Gate(limiter._limiter if type(limiter) is Gate else limiter, handlers)


def _waiting() -> Any:
    span = _spans.current()
    return span.work if span and getattr(span.work, "must_wait", False) else None
