"""The user's own TOML file of rates."""

import os
import re
import tomllib
import unicodedata
from collections.abc import Sequence
from decimal import Decimal
from difflib import get_close_matches
from typing import Any

from .._values.money import EXACT, parse_amount
from .rates import FEES, TOKEN_RATES, Rates, parse_token_rate, warn_if_per_token

MAX_CHARACTERS = 1_000_000
# tomllib takes time and memory that grow with the square of a dotted key's length.
_MOST_DOTS_IN_A_LINE = 200

# Pricing chooses a service tier first and a long-context tier within it, so they nest that way.
_LONG_CONTEXT_KEYS = (*(name for name in TOKEN_RATES if name != "router_input"), *FEES)
_SERVICE_TIER_KEYS = (*_LONG_CONTEXT_KEYS, "long_context")
_MODEL_KEYS = (*_SERVICE_TIER_KEYS, "router_input", "service_tiers", "stated_cost")

_UNITS = 'unit = "per_million" or unit = "per_token"'
FORM = """

unit = "per_million"

[models."gpt-4o"]
input = 2.5
output = 10"""
_KINDS = {bool: "true or false", list: "a list", dict: "a table"}


def load_rates(path: str | os.PathLike[str]) -> dict[str, Rates]:
    """Read rates by model from a TOML file of up to a million characters, for `rates=`.

    The file states `unit = "per_million"` or `"per_token"`, then has one `[models."name"]`
    table of `Rates` keywords for each model. Decimals are read exactly.

    Raises:
        OSError: If the file cannot be read.
        ValueError: If anything in it is wrong. The message names the file, model and key.
    """
    name = os.fspath(path)
    document = _read(name)
    for key in document:
        if key not in ("unit", "models"):
            raise ValueError(
                f"{name}: {key!r} is not a top-level key.{_suggestion(key, ('unit', 'models'))} "
                f'The file holds {_UNITS}, then a [models."name"] table for each model.'
            )
    if "unit" not in document:
        raise ValueError(f"{name}: unit is missing. Put {_UNITS} above the first table.")
    if (unit := document["unit"]) not in ("per_million", "per_token"):
        raise ValueError(f"{name}: unit cannot be {unit!r:.40}. Write {_UNITS}.")
    models = document.get("models")
    if not models or not isinstance(models, dict):
        raise ValueError(f'{name}: models must have a [models."name"] table for each model.')
    reader = _Reader(name, per_million=unit == "per_million")
    return {model: reader.model(model, table) for model, table in models.items()}


def _read(name: str) -> dict[str, Any]:
    def unreadable(cause: str) -> ValueError:
        advice = f"The file must be TOML, not JSON, YAML or CSV, in this form:{FORM}"
        return ValueError(f"{name} {cause} {advice}")

    try:
        with open(name, encoding="utf-8-sig") as file:
            text = file.read(MAX_CHARACTERS + 1)
    except UnicodeDecodeError:
        raise unreadable("is not UTF-8 text. Save it as UTF-8.") from None
    if len(text) > MAX_CHARACTERS:
        raise unreadable(f"has more than {MAX_CHARACTERS:,} characters. Keep only your models.")
    lines = text.split("\n")
    if max(line.count(".") for line in lines) > _MOST_DOTS_IN_A_LINE:
        raise unreadable(f"has a line with more than {_MOST_DOTS_IN_A_LINE} dots.")
    try:
        return tomllib.loads(text, parse_float=Decimal)
    except tomllib.TOMLDecodeError as error:
        raise unreadable(f"cannot be parsed: {error}.{_hint(error, lines)}") from None
    except (ArithmeticError, RecursionError, ValueError):
        raise unreadable("has a number too long or a value nested too deep.") from None


def _hint(error: Exception, lines: list[str]) -> str:
    """What the parser's message leaves out. No line is quoted, as the file may be any other."""
    if "twice" in str(error) or "overwrite" in str(error):
        return " Give each model and each key once."
    at = re.search(r"line (\d+), column", str(error))
    *above, line = [line.strip(" \t") for line in lines[: int(at[1]) if at else None]]
    if odd := re.search(r"[^\t -~]", line.partition("#")[0]):
        return f" The line has the character {unicodedata.name(odd[0], ascii(odd[0]))}. Retype it."
    if line.startswith("```"):
        return " Remove the Markdown fence around the text."
    if line.startswith("[models"):
        return ' A model\'s name goes in straight quotes, as in [models."openai/gpt-4.1"].'
    key = line.partition("=")[0].strip()
    if key == "unit":
        return f" Write {_UNITS}."
    if key not in _LONG_CONTEXT_KEYS:
        return ""
    table = next((line for line in reversed(above) if line.startswith("[")), "the file")
    return f" In {table}, {key} must be a plain number such as 0.50, with no currency sign."


class _Reader:
    """Turns tables into `Rates`. `where` names the file, the model and the keys so far."""

    def __init__(self, name: str, per_million: bool) -> None:
        self._name = name
        self._per_million = per_million

    def model(self, model: str, table: object) -> Rates:
        where = f"{self._name}, model {model!r}: "
        if not model or model != model.strip():
            raise ValueError(f"{where}a name cannot be empty, or start or end with a space.")
        if not isinstance(table, dict):
            raise ValueError(f'{where}write its rates as a table, under [models."{model}"].')
        for key, value in table.items():
            if isinstance(value, dict) and not get_close_matches(key, _MODEL_KEYS, 1, 0.75):
                raise ValueError(
                    f"{where}{key!r} is not a rate. A model name with a dot needs quotes: write "
                    f'[models."{model}.{_dotted_name(key, value)}"].'
                )
        return self._rates(where, table, _MODEL_KEYS)

    def _rates(self, where: str, table: dict[str, Any], keys: Sequence[str]) -> Rates:
        for key in table:
            if key not in keys:
                advice = _suggestion(key, keys) or f" The keys here are: {', '.join(keys)}."
                raise ValueError(f"{where}{key} is not a known key.{advice}")
        for key in ("input", "output"):
            if key not in table:
                raise ValueError(f"{where}{key} is missing. Add it, as 0 if it costs nothing.")
        if self._per_million:
            prices = {key: _number(where + key, table[key]) for key in ("input", "output")}
            warn_if_per_token(prices, where, remedy='write unit = "per_token"')
        return Rates(**{key: self._value(where + key, key, value) for key, value in table.items()})

    def _value(self, where: str, key: str, value: object) -> Any:
        if key == "long_context":
            return self._long_context(where, value)
        if key == "service_tiers":
            return self._service_tiers(where, value)
        if key == "stated_cost":
            if not isinstance(value, bool):
                raise ValueError(f"{where} must be true or false, with no quotes.")
            return value
        amount = _number(where, value)
        if key in FEES:
            return amount
        if self._per_million:
            amount = amount.scaleb(-6, EXACT)
        return parse_token_rate(amount, where)

    def _long_context(self, where: str, tiers: object) -> dict[int, Rates]:
        advice = 'a table of rates for each number of tokens: [models."name".long_context.200_000].'
        if not isinstance(tiers, dict):
            raise ValueError(f"{where} must have {advice}")
        found: dict[int, Rates] = {}
        for key, table in tiers.items():
            if not re.fullmatch(r"[1-9](_?[0-9]){0,15}", key) or not isinstance(table, dict):
                raise ValueError(f"{where}.{key} is not a tier. Write {advice}")
            if int(key) in found:
                raise ValueError(f"{where}.{key} is given twice. Keep one.")
            found[int(key)] = self._rates(f"{where}.{key}.", table, _LONG_CONTEXT_KEYS)
        return found

    def _service_tiers(self, where: str, tiers: object) -> dict[str, Rates | Decimal]:
        if not isinstance(tiers, dict):
            raise ValueError(f"{where} must be a table by tier, such as {{ flex = 0.5 }}.")
        return {
            tier: (
                self._rates(f"{where}.{tier}.", value, _SERVICE_TIER_KEYS)
                if isinstance(value, dict)
                else _number(f"{where}.{tier}", value)
            )
            for tier, value in tiers.items()
        }


def _number(where: str, value: object) -> Decimal:
    if type(value) not in (int, Decimal, str):
        raise ValueError(f"{where} must be a number, not {_KINDS.get(type(value), 'a date')}.")
    return parse_amount(value, where)


def _suggestion(key: str, keys: Sequence[str]) -> str:
    return "".join(f" Did you mean {near}?" for near in get_close_matches(key.lower(), keys, 1))


def _dotted_name(key: str, table: dict[str, Any]) -> str:
    """The rest of a model's name, which TOML took for nested tables."""
    for inner, value in table.items():
        if isinstance(value, dict) and inner not in _MODEL_KEYS:
            return f"{key}.{_dotted_name(inner, value)}"
    return key
