"""Describes the public names of whichever version of the package is imported."""

import dataclasses
import importlib
import inspect

PACKAGE = "executionkit_integrations"
MODULES = [PACKAGE, f"{PACKAGE}.langchain", f"{PACKAGE}.llama_index", f"{PACKAGE}.executionkit"]
PROTOCOLS = {"__enter__", "__exit__", "__aenter__", "__aexit__", "__add__", "__sub__"}
REQUIRED = "required"


def describe(module_name):
    """By dotted name, a description of each export and of each of its members."""
    module = importlib.import_module(module_name)
    found = {}
    for name in module.__all__:
        value = getattr(module, name)
        found[name] = _describe(value)
        if inspect.isclass(value):
            for member in _own_members(value):
                found[f"{name}.{member}"] = _describe(inspect.getattr_static(value, member))
    return found


def _own_members(kind):
    """Those that no framework's base class defines. Its callbacks are the framework's to name."""
    inherited = {name for base in kind.__mro__ if not _is_ours(base) for name in vars(base)}
    public = {name for name in dir(kind) if not name.startswith("_") or name in PROTOCOLS}
    return sorted(public - inherited - set(_fields(kind)))


def _is_ours(kind):
    return kind.__module__.startswith(PACKAGE)


def _describe(value):
    if inspect.isclass(value):
        return {
            "bases": {base.__name__ for base in value.__mro__ if _is_public(base)},
            "fields": _fields(value),
            # Only a tracker makes a Report, so its constructor is not public.
            "arguments": [] if value.__name__ == "Report" else _arguments(value.__init__),
        }
    if isinstance(value, classmethod):
        return _describe(value.__func__)
    if inspect.isfunction(value):
        return {"arguments": _arguments(value), "is_async": inspect.iscoroutinefunction(value)}
    return {"can_be_set": isinstance(value, property) and value.fset is not None}


def _is_public(kind):
    return not _is_ours(kind) or kind.__name__ in importlib.import_module(PACKAGE).__all__


def _fields(kind):
    if dataclasses.is_dataclass(kind):
        return [field.name for field in dataclasses.fields(kind)]
    return list(getattr(kind, "_fields", ()))


def _arguments(function):
    """The name, kind and default of each named argument."""
    return [
        (each.name, each.kind.name, REQUIRED if each.default is each.empty else repr(each.default))
        for each in inspect.signature(function).parameters.values()
        if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)
    ]
