"""The one way in which this package changes other people's code.

Each library's patches are listed in one `Patches`: in `_wire/patches.py`, in each adapter's
`_patches.py`, and in `threads.py`.
"""

import inspect
import sys
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial, update_wrapper, wraps
from types import FunctionType, MethodType
from typing import Any

import wrapt

from .._values.warn import WarnOnce

# It is called with the bound method, its instance, and the call's `args` and `kwargs`.
Wrapper = Callable[[Any, Any, Any, Any], Any]

_ASYNC_OR_GENERATOR = inspect.CO_COROUTINE | inspect.CO_GENERATOR | inspect.CO_ASYNC_GENERATOR

_lock = threading.RLock()
_warn = WarnOnce()


@dataclass(eq=False)
class Patch:
    """A wrap of one method, or of one function if `owner` is empty.

    Attributes:
        in_subclasses: Whether to wrap the method in every subclass too, present and future.
        is_optional: Whether a release that we support lacks the method.
    """

    module: str
    owner: str
    name: str
    wrapper: Wrapper
    in_subclasses: bool = False
    is_optional: bool = False
    on_top: object = None  # What was in the method's place when we last looked.


class Patches:
    """One library's patches.

    Args:
        if_missing: What the user loses if a method has moved. It ends the warning.
    """

    def __init__(self, *patches: Patch, if_missing: str) -> None:
        self.patches = patches
        self._if_missing = if_missing
        self._is_installed = False

    def install(self) -> None:
        """Wrap each method, now or when its module is imported. A repeat is cheap.

        It puts back a wrap that is gone, as happens when a package that patched a method before
        us restores it.
        """
        was_installed, self._is_installed = self._is_installed, True
        for patch in self.patches:
            if sys.modules.get(patch.module):
                self._apply(patch)
            elif not was_installed and patch.module not in sys.modules:
                # Importing every HTTP library here would take most of a second.
                wrapt.register_post_import_hook(partial(self._apply, patch), patch.module)

    def uninstall(self) -> None:
        """Take off each wrap, unless somebody else's is on top of it."""
        self._is_installed = False
        for patch in self.patches:
            owner = _owner_of(patch)
            for each in _family_of(owner) if patch.in_subclasses else [owner]:
                method = getattr(each, "__dict__", {}).get(patch.name)
                if method is not None and _wrapper_of(method) is patch.wrapper:
                    setattr(each, patch.name, method.__wrapped__)
            patch.on_top = None

    def _apply(self, patch: Patch, imported: object = None) -> None:
        owner = _owner_of(patch)
        method = getattr(owner, "__dict__", {}).get(patch.name)
        if not self._is_installed or (method is not None and method is patch.on_top):
            return
        if not hasattr(owner, patch.name):
            is_being_imported = getattr(sys.modules[patch.module].__spec__, "_initializing", False)
            if not (patch.is_optional or is_being_imported):
                name = ".".join(filter(None, [patch.module, patch.owner, patch.name]))
                _warn(f"{name} is missing from this release, so {self._if_missing}")
            return
        if patch.owner and not isinstance(owner, type):
            return  # A test has put a mock in the class's place.
        with _lock:
            if patch.in_subclasses:
                self._wrap_subclasses(patch, owner)
            else:
                _wrap(owner, patch, inspect.getattr_static(owner, patch.name))
            patch.on_top = vars(owner).get(patch.name)

    def _wrap_subclasses(self, patch: Patch, base: Any) -> None:
        for kind in _family_of(base):
            _wrap_where_defined(kind, patch)
        if patch.on_top is None:
            # Both frameworks' models are pydantic's, which calls this hook for each new subclass.
            earlier = base.__pydantic_init_subclass__.__func__

            def wrap_new_subclass(kind: type, /, **keywords: Any) -> None:
                earlier(kind, **keywords)
                if self._is_installed:
                    _wrap_where_defined(kind, patch)

            base.__pydantic_init_subclass__ = classmethod(wrap_new_subclass)


def _owner_of(patch: Patch) -> Any:
    module = sys.modules.get(patch.module)
    return getattr(module, patch.owner, None) if patch.owner else module


def _family_of(kind: type) -> Iterator[type]:
    yield kind
    subclasses: list[type] = kind.__subclasses__()
    for subclass in subclasses:
        yield from _family_of(subclass)


def _wrap_where_defined(kind: type, patch: Patch) -> None:
    """A class may get the method from a mixin that is no model."""
    for owner in kind.__mro__:
        method = vars(owner).get(patch.name)
        if method is not None and not getattr(method, "__isabstractmethod__", False):
            _wrap(owner, patch, method)


def _wrap(owner: object, patch: Patch, method: Any) -> None:
    if not hasattr(type(method), "__get__"):
        return  # A test's mock is not given `self`, and sends nothing.
    inner = method.fget if isinstance(method, property) else method
    while callable(inner):
        if _wrapper_of(inner) is patch.wrapper:
            return
        inner = getattr(inner, "__wrapped__", None)
    if isinstance(method, property) and method.fget:
        # This wrapper gets the instance as its only argument.
        wrap: object = method.getter(wrapt.FunctionWrapper(method.fget, patch.wrapper))
    elif patch.owner and inspect.isfunction(method):
        wrap = _wrap_of_a_method(method, patch.wrapper)
    else:  # A module's function, or a static, class or cached method.
        wrap = wrapt.FunctionWrapper(method, patch.wrapper)
    setattr(owner, patch.name, wrap)


def _wrap_of_a_method(method: Any, wrapper: Wrapper) -> Any:
    """`wrapt` is not used here, for three reasons.

    Users copy and pickle `model.invoke`, LangChain asks with `is` whether a class overrides a
    method, and OpenTelemetry takes any `wrapt` wrap for its own and removes it when turned off.
    """

    @wraps(method)
    def wrap(self: object, /, *args: Any, **kwargs: Any) -> Any:
        return wrapper(method.__get__(self, type(self)), self, args, kwargs)

    vars(wrap).pop("opentelemetry_instrumentation_requests_applied", None)  # For the same reason.
    vars(wrap)["_self_wrapper"] = wrapper  # Where `wrapt` keeps it.
    return _Lookalike(wrap) if method.__code__.co_flags & _ASYNC_OR_GENERATOR else wrap


class _Lookalike:
    """A wrap that `inspect` takes for the async function or the generator that it surrounds."""

    __class__ = FunctionType  # type: ignore[assignment]

    def __init__(self, wrap: Any) -> None:
        self._wrap = wrap
        update_wrapper(self, wrap)
        self.__wrapped__ = wrap.__wrapped__

    def __getattr__(self, name: str) -> Any:
        return getattr(self.__wrapped__, name)

    def __get__(self, instance: object, owner: object = None) -> Any:
        return self if instance is None else MethodType(self, instance)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._wrap(*args, **kwargs)

    def __reduce__(self) -> Any:
        return self._wrap.__qualname__


def _wrapper_of(method: object) -> object:
    return getattr(method, "_self_wrapper", None)


def argument(args: Any, kwargs: Any, place: int, name: str) -> Any:
    """One argument of a wrapped call, however it was passed. None if it was left out."""
    return args[place] if len(args) > place else kwargs.get(name)
