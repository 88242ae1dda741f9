"""From a provider's usage object to counts that have been checked against each other."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace
from decimal import Decimal
from typing import Any

from .._values.usage import CallUsage, Reply
from .fields import amount, flatten, given_fields, part, text_at
from .models import is_same_model
from .shapes import HARMLESS, SHAPES, STANDARD_TIERS, STATED_COSTS, TIER_PREFIX, TIERS, Shape

_LARGEST_COUNT = 10**12
_XAI_TICKS_IN_A_DOLLAR = 10**10
_MOST_UNKNOWN_FIELDS = 16
# OpenRouter counts reasoning by itself, so it can slightly exceed the output that is billed.
_RECOUNT_MARGIN = 1.25

_UNREADABLE = "its usage has a count that is not a whole number of tokens."
_DO_NOT_ADD_UP = "the counts in its usage do not add up."


def read_usage(usage: Any) -> CallUsage | None:
    """All the counts of a usage object. None if it has no shape that we know, or makes no sense."""
    return read_counts(usage).total_usage


def read_counts(
    usage: Any,
    tiers: Collection[Any] = (),
    searches: int = 0,
    billed_refusers: Collection[str] = (),
) -> Reply:
    """As `read_usage`, with the passes kept apart, and with what is in doubt.

    Args:
        tiers: The service tiers, where the reply names them outside its usage.
        searches: The web searches, where the reply counts them outside its usage.
        billed_refusers: The models whose refusal, before a fallback, is billed with no output.
    """
    fields = given_fields(usage)
    iterations = fields.pop("iterations", None)
    flat = flatten(fields)
    shape = shape_of(fields)
    if shape is None:
        return Reply(unknown_fields=unknown_fields(flat))
    others = {path: value for path, value in flat.items() if path not in shape.known_paths}
    try:
        counts = _counts_in(flat, shape)
        total = _count(flat.get(shape.total, 0))
    except ValueError:
        return Reply(doubt=_UNREADABLE)
    counts["searches"] = counts.get("searches") or searches
    unknown = unknown_fields(others)
    tiers = [*tiers, *(others[name] for name in TIERS if name in others)]
    counted = CallUsage(
        **counts, service_tiers=_tier_names(tiers), stated_cost=_stated_cost(others)
    )
    counted, adds_up = _reconcile(counted, total, shape)
    has_tokens = counted.input_tokens or counted.output_tokens
    if not (has_tokens or counted.searches or counted.stated_cost):
        return Reply(unknown_fields=unknown)  # Some servers fill in zeros when they do not count.
    doubt = "" if adds_up else _DO_NOT_ADD_UP
    reply = Reply(counted, doubt=doubt, unknown_fields=unknown, is_summary=shape.is_summary)
    if isinstance(iterations, list):
        return _with_iterations(reply, iterations, counted.service_tiers, billed_refusers)
    return reply


def usage_kept_apart(metadata: Mapping[str, Any]) -> dict[str, Any]:
    """The fields of a provider's usage that a framework has moved beside its own counts."""
    searches = metadata.get("num_search_queries")
    stated = {"server_tool_use": {"web_search_requests": searches}} if searches else {}
    cost = amount(metadata.get("cost"))
    if cost is None:
        return stated
    upstream = amount(part(metadata.get("cost_details"), "upstream_inference_cost")) or 0
    # `is_byok` is lost on the way. A cost below the provider's is only OpenRouter's fee for the
    # use of the user's own key, so the rates apply.
    return stated if cost < upstream else {**stated, "cost": cost}


def unknown_fields(flat: Mapping[str, Any]) -> tuple[str, ...]:
    """The paths of these that hold a count or cost, unless they are known to be harmless."""
    paths = [path for path, value in flat.items() if amount(value) and not HARMLESS.fullmatch(path)]
    return tuple(sorted(paths)[:_MOST_UNKNOWN_FIELDS])


def shape_of(usage: Mapping[str, Any]) -> Shape | None:
    """The shape of these fields, whose names are in snake case, if we know it."""
    for shape in SHAPES:
        if not usage.keys().isdisjoint(shape.markers):
            return shape
    return None


def _counts_in(flat: Mapping[str, Any], shape: Shape) -> dict[str, Any]:
    counts = dict.fromkeys(shape.counts, 0)
    for name, paths in shape.sums:
        for path in () if counts[name] else paths:
            if path in flat:
                counts[name] += _count(flat[path])
    return counts


def _count(value: Any) -> int:
    number = amount(value or 0)
    if number is None or number > _LARGEST_COUNT or not number.is_integer():
        raise ValueError("not a count")
    return int(number)


def _reconcile(usage: CallUsage, total: int, shape: Shape) -> tuple[CallUsage, bool]:
    """Put into input and output what a server counts beside them. Says whether all adds up."""
    inputs, outputs = usage.input_tokens, usage.output_tokens
    cached = usage.cache_read_tokens + usage.cache_write_tokens
    surplus = total - inputs - outputs if total else 0
    # Some totals leave out the cache or the reasoning.
    adds_up = surplus >= 0 or -surplus in (cached, usage.reasoning_tokens)
    if surplus > 0 and surplus == cached != usage.reasoning_tokens:
        inputs += cached
    elif surplus > 0 and inputs:
        # xAI counts reasoning beside the output, and Gemini's OpenAI endpoint only in the total.
        outputs += surplus
        is_hidden_thinking = shape.total_may_hide_thinking and not usage.reasoning_tokens
        adds_up = is_hidden_thinking or usage.reasoning_tokens == surplus
    elif surplus > 0:
        inputs = surplus
    if max(usage.cache_read_tokens, usage.cache_write_tokens) > inputs:
        inputs, adds_up = inputs + cached, False
    if usage.reasoning_tokens > outputs * (_RECOUNT_MARGIN if total else 1):
        outputs, adds_up = outputs + usage.reasoning_tokens, False
    if max(usage.audio_input_tokens, usage.image_input_tokens) > inputs:
        adds_up = False
    if usage.audio_output_tokens + usage.image_output_tokens > outputs:
        adds_up = False
    return usage._replace(input_tokens=inputs, output_tokens=outputs), adds_up


def _with_iterations(
    reply: Reply, entries: list[Any], tiers: tuple[str, ...], billed_refusers: Collection[str]
) -> Reply:
    """Add the billed entries of Anthropic's `iterations` that its top-level counts leave out."""
    answers = [entry for entry in entries if text_at(entry, "type") == "fallback_message"]
    # After a fallback the top level has only this model, though a stream began with another.
    fallback_model = text_at(answers[-1:], "model")
    for entry in entries:
        kind, model = text_at(entry, "type"), text_at(entry, "model")
        has_declined = bool(answers) and kind == "message" and model != fallback_model
        if kind in ("message", "fallback_message") and not has_declined:
            continue
        counts = replace(read_counts(entry, tiers), model=model)
        has_output = counts.usage is not None and counts.usage.output_tokens > 0
        is_billed_refusal = any(is_same_model(each, model) for each in billed_refusers)
        if not has_declined or has_output or is_billed_refusal:
            reply = reply.with_pass(counts)
    return replace(reply, model=fallback_model)


def _tier_names(tiers: Iterable[Any]) -> tuple[str, ...]:
    names = []
    for given in tiers:
        tier = getattr(given, "value", given)  # Gemini's SDK gives enums.
        if tier and isinstance(tier, str):
            name = TIER_PREFIX.sub("", tier.lower())
            if name not in STANDARD_TIERS and name not in names:
                names.append(name)
    return tuple(names)


def _stated_cost(flat: Mapping[str, Any]) -> float | str | None:
    costs = [amount(flat[path]) for path in STATED_COSTS if path in flat]
    cost = next((each for each in costs if each is not None), None)
    if cost is None:
        ticks = amount(flat.get("cost_in_usd_ticks"))
        return None if ticks is None else ticks / _XAI_TICKS_IN_A_DOLLAR
    if not flat.get("is_byok"):
        return cost
    # With the user's own provider key, OpenRouter's `cost` is only its fee.
    upstream = amount(flat.get("cost_details.upstream_inference_cost"))
    return None if upstream is None else float(Decimal(str(cost)) + Decimal(str(upstream)))
