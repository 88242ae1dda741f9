"""Reading a provider's data, whether it is wire JSON or an SDK's object, in any letter case."""

import re
from collections.abc import Mapping
from enum import Enum
from functools import lru_cache
from numbers import Number
from typing import Any

from .._values.money import LARGEST_AMOUNT

_WORD_BREAK = re.compile(r"(?<=[a-z0-9])(?=[A-Z])")
# A list of counts names each item by one of these fields, as in [{"modality": "AUDIO", ...}].
_ITEM_NAMES = ("modality", "ttl")
_DEEPEST = 6


def part(source: Any, name: str) -> Any:
    """A dict's item or an object's attribute; None if it has none."""
    if isinstance(source, Mapping):
        return source.get(name)
    return getattr(source, name, None)


def fields_of(source: Any) -> Mapping[str, Any]:
    """A dict as it is, or an object's fields. Anything else has none."""
    if isinstance(source, Mapping):
        return source
    if isinstance(source, str | Enum | type):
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


def values_at(source: Any, path: str) -> list[Any]:
    """Each value at a path of snake-case names joined by dots. Lists are looked through."""
    found = []
    if isinstance(source, list | tuple):
        for item in source:
            found += values_at(item, path)
    elif path:
        name, _, rest = path.partition(".")
        for key, value in fields_of(source).items():
            if value is not None and snake_case(key) == name:
                found += values_at(value, rest)
    elif source is not None:
        found.append(source.value if isinstance(source, Enum) else source)
    return found


class Paths:
    """Several places in which to look, among fields whose own names are in snake case already.

    Unlike `values_at`, it need not go through all the fields, which counts in a stream's events.
    """

    def __init__(self, *paths: str) -> None:
        self._paths = [path.partition(".") for path in paths]

    def values(self, fields: Mapping[str, Any]) -> list[Any]:
        found = []
        for name, _, rest in self._paths:
            if name in fields:
                found += values_at(fields[name], rest)
        return found

    def text(self, fields: Mapping[str, Any]) -> str:
        """The first text found; "" if there is none."""
        return text_at(self.values(fields), "")


def text_at(source: Any, *paths: str) -> str:
    """The first text at any of these paths; "" if there is none."""
    for path in paths:
        for value in values_at(source, path):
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
    for name, value in fields_of(source).items():
        if value is None:
            continue
        path = prefix + snake_case(name)
        if isinstance(value, list | tuple):
            flat |= _flatten_items(value, path)
        elif isinstance(value, Enum):
            flat[path] = value.value
        elif isinstance(value, str | Number):
            flat[path] = value
        else:
            flat |= flatten(value, f"{path}.")
    return flat


def _flatten_items(items: Any, path: str) -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for item in items:
        name = text_at(item, *_ITEM_NAMES).lower()
        for key, value in flatten(item, f"{path}.{name}." if name else f"{path}.").items():
            is_repeated_count = type(value) is int and type(flat.get(key)) is int
            flat[key] = flat[key] + value if is_repeated_count else value
    return flat
