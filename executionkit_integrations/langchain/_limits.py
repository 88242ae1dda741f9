"""Output limits that a start event does not show, and the lowering of one for the middleware."""

from collections.abc import Mapping
from contextvars import ContextVar
from dataclasses import replace
from typing import Any, NamedTuple

from langchain_core.runnables import RunnableBinding

from .._meter.request import Request
from .._providers.shapes import part
from ._internals import models
from ._request import LIMITS, NESTED_OPTIONS, limit_in

_LOWEST_ON_THE_RESPONSES_API = 16


class Steering(NamedTuple):
    """Set while `BudgetMiddleware` runs a model or a tool. End events then raise nothing."""

    model: Any = None  # A copy made for this one call, so that its limit can be lowered.


STEERING: ContextVar[Steering | None] = ContextVar("executionkit_steering", default=None)


def copy_for_one_call(
    model: Any, settings: dict[str, Any], may_lower: bool
) -> tuple[Any, dict[str, Any], Steering]:
    """The model and settings to call with: with stream usage, and a limit that can be lowered."""
    if isinstance(model, RunnableBinding):
        bound, settings, steering = copy_for_one_call(model.bound, settings, may_lower)
        return model.model_copy(update={"bound": bound}), settings, steering
    fields = vars(model)
    changes: dict[str, Any] = {}
    if not fields.get("stream_usage", True):
        changes["stream_usage"] = True
    if may_lower and (name := _limit_field(model)):
        given = {key: settings[key] for key in LIMITS if key in settings}
        changes[name] = limit_in(given) or fields[name]
        settings = {key: value for key, value in settings.items() if key not in given}
    if not changes:
        return model, settings, Steering()  # A copy would lose a stateful model's state.
    copy = model.model_copy(update=changes)
    models.forget_description(copy)
    return copy, settings, Steering(copy if may_lower and _limit_field(copy) else None)


def with_true_limit(request: Request) -> tuple[Request, Any]:
    """For "before_limit". Returns the request, and its model if the limit can be lowered."""
    steering = STEERING.get()
    model, keywords = models.calling_model()
    if model is None:
        return request, None
    # Ollama's start shows no limit, nor a text model's the one that it was called with.
    limit = max(request.output_limit or 0, limit_in(keywords)) or limit_in(vars(model))
    request = replace(request, output_limit=limit or None)
    if steering is None or model is not steering.model or limit_in(keywords):
        return request, None
    return replace(request, lowest_limit=_lowest_limit(vars(model) | keywords)), model


def set_limit(model: Any, limit: int) -> None:
    """`model` is our own copy, but the dicts in it are the user's."""
    vars(model).update(_lowered(vars(model), limit), **{_limit_field(model): limit})
    model.model_fields_set.add(_limit_field(model))
    models.forget_description(model)


def _lowered(options: Mapping[str, Any], limit: int) -> dict[str, Any]:
    changes: dict[str, Any] = {name: limit for name in LIMITS if options.get(name)}
    for name in NESTED_OPTIONS:
        if isinstance(inner := options.get(name), Mapping):
            changes[name] = {**inner, **_lowered(inner, limit)}
    return changes


def _limit_field(model: Any) -> str:
    return next((name for name in LIMITS if name in vars(model)), "")


def _lowest_limit(options: Mapping[str, Any]) -> int:
    on_bedrock = part(options.get("additional_model_request_fields"), "thinking")
    if budget := part(options.get("thinking") or on_bedrock, "budget_tokens"):
        return int(budget) + 1
    # An OpenAI model may choose that API by itself.
    return _LOWEST_ON_THE_RESPONSES_API if "use_responses_api" in options else 1
