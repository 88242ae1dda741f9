"""How each provider reports usage. A new shape is one row of SHAPES.

A path is names joined by dots, read from dicts and objects alike. `a|b` is the first that is
there, `a+b` is their sum, and `list[key=value]` picks the items of a list, whose counts are summed.
"""

import math
import re
from collections.abc import Callable, Mapping
from functools import lru_cache
from typing import Any, NamedTuple

from .._values.usage import CallUsage


class Shape(NamedTuple):
    """Paths into a provider's usage object. The fields after `total` are `CallUsage`'s."""

    name: str
    marker: str  # What an object of this shape has, and none further down the table.
    total: str = ""  # Input plus output, where that shows output that is counted nowhere else.
    input_tokens: str = ""
    output_tokens: str = ""
    cache_read_tokens: str = ""
    cache_write_tokens: str = ""
    reasoning_tokens: str = ""
    cache_write_1h_tokens: str = ""
    audio_input_tokens: str = ""
    audio_output_tokens: str = ""
    image_output_tokens: str = ""
    searches: str = ""


def _with_iterations(count: str) -> str:
    # Anthropic's top-level counts leave out the compaction and advisor passes.
    passes = (f"iterations[type={kind}].{count}" for kind in ("compaction", "advisor_message"))
    return "+".join((count, *passes))


SHAPES = (
    Shape(
        "OpenAI chat and completions, and their look-alikes",
        marker="prompt_tokens",
        total="total_tokens",
        input_tokens="prompt_tokens",
        output_tokens="completion_tokens",
        cache_read_tokens="prompt_tokens_details.cached_tokens|prompt_cache_hit_tokens"
        "|num_cached_tokens|cached_tokens",
        cache_write_tokens="prompt_tokens_details.cache_write_tokens",
        reasoning_tokens="completion_tokens_details.reasoning_tokens",
        audio_input_tokens="prompt_tokens_details.audio_tokens",
        audio_output_tokens="completion_tokens_details.audio_tokens",
        image_output_tokens="completion_tokens_details.image_tokens",
        searches="server_tool_use.web_search_requests",
    ),
    Shape(
        "LangChain's usage_metadata, whose keys gain a prefix on OpenAI's service tiers",
        marker="input_token_details|output_token_details",
        total="total_tokens",
        input_tokens="input_tokens",
        output_tokens="output_tokens",
        cache_read_tokens="input_token_details.cache_read|input_token_details.priority_cache_read"
        "|input_token_details.flex_cache_read",
        cache_write_tokens="input_token_details.cache_creation"
        "|input_token_details.priority_cache_creation|input_token_details.flex_cache_creation"
        "|input_token_details.ephemeral_5m_input_tokens"
        "+input_token_details.ephemeral_1h_input_tokens",
        cache_write_1h_tokens="input_token_details.ephemeral_1h_input_tokens",
        reasoning_tokens="output_token_details.reasoning|output_token_details.priority_reasoning"
        "|output_token_details.flex_reasoning",
        audio_input_tokens="input_token_details.audio",
        audio_output_tokens="output_token_details.audio",
    ),
    Shape(
        "OpenAI Responses",
        marker="input_tokens_details",
        total="total_tokens",
        input_tokens="input_tokens",
        output_tokens="output_tokens",
        cache_read_tokens="input_tokens_details.cached_tokens",
        cache_write_tokens="input_tokens_details.cache_write_tokens",
        reasoning_tokens="output_tokens_details.reasoning_tokens",
    ),
    Shape(
        "Anthropic, whose input leaves out the cache",
        marker="cache_read_input_tokens|cache_creation_input_tokens|server_tool_use|iterations",
        input_tokens="+".join(
            map(
                _with_iterations,
                ("input_tokens", "cache_read_input_tokens", "cache_creation_input_tokens"),
            )
        ),
        output_tokens=_with_iterations("output_tokens"),
        cache_read_tokens=_with_iterations("cache_read_input_tokens"),
        cache_write_tokens=_with_iterations("cache_creation_input_tokens"),
        cache_write_1h_tokens=_with_iterations("cache_creation.ephemeral_1h_input_tokens"),
        reasoning_tokens="output_tokens_details.thinking_tokens",
        searches="server_tool_use.web_search_requests",
    ),
    Shape(
        "Input and output alone",
        marker="output_tokens|input_tokens",
        total="total_tokens",
        input_tokens="input_tokens",
        output_tokens="output_tokens",
    ),
    Shape(
        "Gemini, whose output leaves out the thoughts",
        marker="prompt_token_count",
        input_tokens="prompt_token_count+tool_use_prompt_token_count",
        output_tokens="candidates_token_count+thoughts_token_count",
        cache_read_tokens="cached_content_token_count",
        reasoning_tokens="thoughts_token_count",
        audio_input_tokens="prompt_tokens_details[modality=AUDIO].token_count",
        audio_output_tokens="candidates_tokens_details[modality=AUDIO].token_count",
        image_output_tokens="candidates_tokens_details[modality=IMAGE].token_count",
    ),
    Shape(
        "Bedrock Converse, whose input leaves out the cache",
        marker="inputTokens",
        input_tokens="inputTokens+cacheReadInputTokens+cacheWriteInputTokens",
        output_tokens="outputTokens",
        cache_read_tokens="cacheReadInputTokens",
        cache_write_tokens="cacheWriteInputTokens",
        cache_write_1h_tokens="cacheDetails[ttl=1h].inputTokens",
    ),
    Shape(
        "Ollama",
        marker="eval_count",
        input_tokens="prompt_eval_count",
        output_tokens="eval_count",
    ),
)

_STANDARD_TIERS = {"default", "standard", "auto", "on_demand", "global", "not_available"}
_EXTRAS = frozenset(("service_tier", "speed", "inference_geo", "cost", "cost_in_usd_ticks"))
_LARGEST_COUNT = 10**12
_XAI_TICKS = -10


def part(source: Any, name: str) -> Any:
    """A dict's item or an object's attribute; None if it has none."""
    if type(source) is dict or isinstance(source, Mapping):
        return source.get(name)
    return getattr(source, name, None)


def read_usage(usage: Any, tier: Any = None, searches: int = 0) -> CallUsage | None:
    """Read a provider's usage object. None if it has no shape that we know, or makes no sense.

    Args:
        tier: The service tier, where the reply names it outside its usage.
        searches: The web searches, where the reply counts them outside its usage.
    """
    if not usage:
        return None
    fields = usage if type(usage) is dict else _fields_of(usage)
    for marker, total, readers, has_extras in _plans_for(tuple(fields)):
        if fields[marker] is not None:
            try:
                counts = _read_counts(fields, total, readers)
            except (TypeError, ValueError, OverflowError):
                return None
            if not counts[0] and not counts[1]:
                return None  # Some servers fill in zeros when they do not count.
            counts[10] = counts[10] or searches
            if tier or has_extras:
                return CallUsage(*counts, _tiers(fields, tier), _stated_cost(fields))
            return CallUsage(*counts, (), None)
    return None


def grounded_searches(grounding: Any, model: str) -> int:
    """Gemini 1 and 2 bill a grounded prompt once, and later models each of its queries."""
    queries = len(part(grounding, "web_search_queries") or ())
    return min(queries, 1) if "gemini-1" in model or "gemini-2" in model else queries


_Reader = Callable[[Any], int]
_Readers = list[tuple[int, str, _Reader | None]]  # A count's place, its path and its reader.


@lru_cache(maxsize=128)
def _plans_for(keys: tuple[str, ...]) -> list[tuple[str, str, _Readers, bool]]:
    """The shapes that an object with these keys may have, with the paths that can lead anywhere."""
    plans = []
    for shape in SHAPES:
        readers: _Readers = [
            (CallUsage._fields.index(name), path, None if path in keys else _compile(path))
            for name, path in zip(Shape._fields[3:], shape[3:], strict=True)
            if any(re.split(r"[.[]", each)[0] in keys for each in re.split("[|+]", path))
        ]
        total = shape.total if shape.total in keys else ""
        has_extras = not _EXTRAS.isdisjoint(keys)
        markers = [marker for marker in shape.marker.split("|") if marker in keys]
        plans += [(marker, total, readers, has_extras) for marker in markers]
    return plans


def _read_counts(usage: dict[str, Any], total: str, readers: _Readers) -> list[int]:
    counts = [0] * 11
    for index, path, reader in readers:
        counts[index] = reader(usage) if reader else _count(usage[path])
    if total:
        counts[1] = max(counts[1], _count(usage[total]) - counts[0])
    if counts[2] + counts[3] > counts[0]:
        counts[0] += counts[2] + counts[3]  # So this server counts the cache apart.
    return counts


def _tiers(usage: dict[str, Any], tier: Any) -> tuple[str, ...]:
    named = (tier or usage.get("service_tier"), usage.get("speed"), usage.get("inference_geo"))
    names = (_plain(name).lower() for name in named if isinstance(name, str) and name)
    return tuple(name for name in names if name not in _STANDARD_TIERS)


def _stated_cost(usage: dict[str, Any]) -> float | str | None:
    if _is_amount(cost := usage.get("cost")):
        if not usage.get("is_byok"):
            return float(usage["cost"])
        # With the user's own key, OpenRouter's `cost` is only its fee.
        upstream = part(usage.get("cost_details"), "upstream_inference_cost")
        return float(cost + upstream) if _is_amount(upstream) else None
    ticks = usage.get("cost_in_usd_ticks")
    return f"{ticks}e{_XAI_TICKS}" if type(ticks) is int and _is_amount(ticks) else None


def _is_amount(value: Any) -> Any:
    return type(value) in (int, float) and math.isfinite(value) and 0 <= value <= 10**15


def _fields_of(usage: Any) -> dict[str, Any]:
    if isinstance(usage, Mapping):
        return dict(usage)
    # SDKs' models keep the fields that they do not know, such as OpenRouter's, as extras.
    return {**getattr(usage, "__dict__", {}), **(getattr(usage, "model_extra", None) or {})}


def _plain(value: Any) -> Any:
    return getattr(value, "value", value)  # Gemini's SDK gives enums.


def _count(value: Any) -> int:
    count = value if type(value) is int else int(value or 0)
    if not 0 <= count <= _LARGEST_COUNT:
        raise ValueError(count)
    return count


def _compile(path: str) -> _Reader:
    if "|" in path:
        first, rest = map(_compile, path.split("|", 1))
        return lambda source: first(source) or rest(source)
    if "+" in path:
        first, rest = map(_compile, path.split("+", 1))
        return lambda source: first(source) + rest(source)
    name, _, below = path.partition(".")
    if not below:
        return lambda source: _count(part(source, name))
    inner = _compile(below)
    if "[" not in name:
        return lambda source: inner(found) if (found := part(source, name)) else 0
    name, _, condition = name.rstrip("]").partition("[")
    key, _, wanted = condition.partition("=")
    return lambda source: sum(
        inner(item) for item in part(source, name) or () if _plain(part(item, key)) == wanted
    )
