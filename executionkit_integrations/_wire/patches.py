"""Every patch of an HTTP library, and its undo."""

import functools
import importlib
import inspect
import threading
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from types import FunctionType, ModuleType
from typing import Any
from weakref import WeakKeyDictionary

from .._meter.meter import wrap_installers
from .._values.errors import CostWarning
from . import messages
from .libraries import aiohttp, botocore, httpx

_Method = Callable[..., Any]


@dataclass(frozen=True, slots=True)
class _Patch:
    module: str
    owner: str
    method: str
    wrap: Callable[[ModuleType, _Method], _Method]


_PATCHES = (
    _Patch("httpx", "Client", "send", httpx.wrap_send),
    _Patch("httpx", "AsyncClient", "send", httpx.wrap_async_send),
    _Patch("httpx2", "Client", "send", httpx.wrap_send),
    _Patch("httpx2", "AsyncClient", "send", httpx.wrap_async_send),
    _Patch("botocore.httpsession", "URLLib3Session", "send", botocore.wrap_send),
    _Patch("aiobotocore.httpsession", "AIOHTTPSession", "send", botocore.wrap_async_send),
    _Patch("aiohttp.client", "ClientSession", "request", aiohttp.wrap_request),
    _Patch("aiohttp.client", "ClientSession", "post", aiohttp.wrap_post),
)

_lock = threading.Lock()
_originals: WeakKeyDictionary[_Method, _Method] = WeakKeyDictionary()  # By our wrap of each.


def install() -> None:
    """Wrap each library that is installed. A repeat puts back a wrap that was taken off.

    That happens when a package that patched a method before us restores it. If another's wrap
    hides ours, we wrap again, and the inner one then does nothing.
    """
    for patch, module, owner in _installed():
        if _needs_wrap(vars(owner)[patch.method]):
            with _lock:
                _wrap(patch, module, owner)


def uninstall() -> None:
    """Take off each wrap, unless somebody else's is on top of it."""
    with _lock:
        for patch, _, owner in _installed():
            method = vars(owner)[patch.method]
            if _is_ours(method):
                setattr(owner, patch.method, _originals.pop(method))


def _wrap(patch: _Patch, module: ModuleType, owner: type) -> None:
    method = vars(owner)[patch.method]
    if _needs_wrap(method):
        original = getattr(owner, patch.method)
        wrapped = functools.wraps(original)(patch.wrap(module, original))
        _originals[wrapped] = method
        setattr(owner, patch.method, wrapped)


def _needs_wrap(method: _Method) -> bool:
    # A test's mock is not given `self`, and sends nothing.
    if _is_ours(method) or not hasattr(type(method), "__get__"):
        return False
    return not _is_ours(inspect.unwrap(method, stop=_is_ours))


def _is_ours(method: _Method) -> bool:
    return type(method) is FunctionType and method in _originals


@functools.cache
def _installed() -> list[tuple[_Patch, ModuleType, type]]:
    found = []
    for patch in _PATCHES:
        try:
            module = importlib.import_module(patch.module)
            owner = getattr(module, patch.owner)
            vars(owner)[patch.method]
        except ModuleNotFoundError:
            continue
        except Exception as error:
            warnings.warn(messages.not_patched(patch.module, error), CostWarning, stacklevel=2)
        else:
            found.append((patch, module, owner))
    return found


wrap_installers.append(install)
