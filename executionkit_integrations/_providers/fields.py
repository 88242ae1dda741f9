"""Reading a provider's data, whether it is wire JSON or an SDK's object, in snake or camel case."""

import re
from collections.abc import Mapping
from enum import Enum
from functools import lru_cache
from numbers import Number
from typing import Any

from .._values.money import LARGEST_AMOUNT

# The concrete classes come first, as an abstract one is several times slower to check.
MAPPINGS = (dict, Mapping)
_SCALARS = (int, str, Number)

_WORD_BREAK = re.compile(r"(?<=[a-z0-9])(?=[A-Z])")
_DEEPEST = 6


def part(source: Any, name: str) -> Any:
    """A dict's item or an object's attribute; None if it has none."""
    return source.get(name) if isinstance(source, MAPPINGS) else getattr(source, name, None)


def fields_of(source: Any) -> Mapping[str, Any]:
    """A dict as it is, or an object's fields. Anything else has none."""
    if isinstance(source, MAPPINGS):
        return source
    if isinstance(source, (str, Enum, type)):
        return {}
    fields: dict[str, Any] = getattr(source, "__dict__", {})
    # Pydantic keeps the fields that an SDK does not know, such as OpenRouter's cost, apart.
    extras = getattr(source, "__pydantic_extra__", None) if fields else None
    return fields | extras if extras else fields


@lru_cache(maxsize=2048)
def snake_case(name: object) -> str:
    return _WORD_BREAK.sub("_", str(name)).lower()


def given_fields(source: Any) -> dict[str, Any]:
    """The fields that are not None, with their names in snake case."""
    fields = fields_of(source)
    return {snake_case(name): value for name, value in fields.items() if value is not None}


def values_at(source: Any, *paths: str) -> list[Any]:
    """Each value at these paths of snake-case names joined by dots. Lists are looked through.

    With no path, that is the source itself, or its items.
    """
    found = []
    if isinstance(source, (list, tuple)):
        for item in source:
            found += values_at(item, *paths)
    elif paths:
        fields, steps = fields_of(source), _first_steps(paths)
        for name in filter(fields.__contains__, steps):
            for rest in steps[name]:
                found += values_at(fields[name], *rest)
    elif source is not None:
        found.append(source.value if isinstance(source, Enum) else source)
    return found


@lru_cache(maxsize=256)
def _first_steps(paths: tuple[str, ...]) -> dict[str, list[list[str]]]:
    """The first name of each path, in snake and in camel case, with the paths that are left."""
    steps: dict[str, list[list[str]]] = {}
    for path in paths:
        name, *rest = path.split(".", 1)
        in_camel_case = re.sub(r"_(.)", lambda match: match[1].upper(), name)
        for spelling in dict.fromkeys((name, in_camel_case)):
            steps.setdefault(spelling, []).append(rest)
    return steps


def text_at(source: Any, *paths: str) -> str:
    """The first text at any of these paths; "" if there is none."""
    for value in values_at(source, *paths):
        if value and isinstance(value, str):
            return value
    return ""


def amount(value: Any) -> float | None:
    """A number, or a text that is one, if it can be a count or a cost."""
    if value is None or isinstance(value, bool):
        return None
    try:
        number = float(value)
    except (TypeError, ValueError, OverflowError):
        return None
    return number if 0 <= number <= LARGEST_AMOUNT else None


def flatten(source: Any, prefix: str = "") -> dict[str, Any]:
    """Every number, text and flag in a usage object, by its snake-case path."""
    flat: dict[str, Any] = {}
    if prefix.count(".") > _DEEPEST:
        return flat
    for name, value in given_fields(source).items():
        path = prefix + name
        if isinstance(value, Enum):
            flat[path] = value.value
        elif isinstance(value, _SCALARS):
            flat[path] = value
        elif isinstance(value, (list, tuple)):
            flat |= _flatten_items(value, path)
        else:
            flat |= flatten(value, f"{path}.")
    return flat


def _flatten_items(items: Any, path: str) -> dict[str, Any]:
    """A list of counts names each item by one of its fields, as in [{"modality": "AUDIO", ...}]."""
    flat: dict[str, Any] = {}
    for item in items:
        name = text_at(item, "modality", "ttl").lower()
        for key, value in flatten(item, f"{path}.{name}." if name else f"{path}.").items():
            is_repeated_count = type(value) is int and type(flat.get(key)) is int
            flat[key] = flat[key] + value if is_repeated_count else value
    return flat
