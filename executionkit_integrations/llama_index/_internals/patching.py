"""Wraps a method of a class, a module or one client, once."""

import threading
from collections.abc import Callable
from functools import wraps
from typing import Any

Function = Callable[..., Any]

_MARK = "_executionkit_wrapper"
lock = threading.RLock()


def owner_of(cls: type, name: str) -> type | None:
    """The class that defines an attribute."""
    return next((base for base in cls.__mro__ if name in vars(base)), None)


def wrap(root: object, path: str, wrapper_for: Callable[[Function], Function]) -> bool:
    """Wrap the function at a dotted path. Returns whether there is one."""
    *parents, name = path.split(".")
    owner = root
    for parent in parents:
        owner = getattr(owner, parent, None)
    with lock:
        original = getattr(owner, name, None)
        if not callable(original):
            return False
        # `dir`, because a mock claims to have every attribute.
        if _MARK not in dir(original):
            wrapper = wraps(original)(wrapper_for(original))
            setattr(wrapper, _MARK, True)
            setattr(owner, name, wrapper)
    return True
