"""Wraps a method of a class or of one client, once."""

import threading
from collections.abc import Callable
from functools import reduce, wraps
from typing import Any

_MARK = "_executionkit_wrapper"
_wrapping = threading.RLock()


def owner_of(cls: type, name: str) -> type | None:
    return next((base for base in cls.__mro__ if name in vars(base)), None)


def wrap_method(cls: type, name: str, wrapper_for: Callable[[Any], Any]) -> None:
    """Wrap a method once, in the class that defines it. The wrapper gets the raw attribute."""
    with _wrapping:
        owner = owner_of(cls, name)
        if owner and not hasattr(original := vars(owner)[name], _MARK):
            setattr(owner, name, _marked(wrapper_for(original), original))


def wrap_client(root: object, path: str, wrapper_for: Callable[[Any], Any]) -> None:
    """Wrap a method once, on this one client object, if it has it."""
    *parents, name = path.split(".")
    owner = reduce(lambda found, parent: getattr(found, parent, None), parents, root)
    with _wrapping:
        if (original := getattr(owner, name, None)) and _MARK not in dir(original):
            setattr(owner, name, _marked(wrapper_for(original), original))


def _marked(wrapper: Any, original: Any) -> Any:
    setattr(wraps(original)(wrapper), _MARK, True)
    return wrapper
