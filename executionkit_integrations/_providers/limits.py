"""The output limit in the body of a chat request, and the input that the body does not show."""

import re
from collections.abc import Mapping
from typing import Any

from .apis import ANTHROPIC, OPENAI_CHAT, RESPONSES, Api, is_deployment
from .fields import snake_case, text_at, values_at
from .options import Options, with_limit

# OpenAI's reasoning models reject `max_tokens`, and many compatible servers ignore the newer name.
_REASONING_MODELS = re.compile(r"(^|/)(o\d|gpt-[5-9])")
# OpenAI's completion models stop this early unless they are told otherwise.
_COMPLETION_MODELS = re.compile(r"(gpt-3\.?5-turbo-instruct|davinci|babbage)")
_DEFAULT_OF_COMPLETIONS = 16

_KEPT_INPUT = (
    *("previous_response_id", "conversation", "prompt.id"),  # OpenAI's Responses.
    "thread.previous_message_id",  # Anthropic.
    "cached_content",  # Gemini.
    "extra_body.google.cached_content",  # Gemini's OpenAI endpoint.
    "prompt_variables",  # Bedrock's stored prompts.
    "conversation_id",  # Cohere.
    "agent_id",  # Mistral.
)


def output_limit(api: Api, options: Options) -> int | None:
    """The most output tokens of one choice or fallback. None if the request sets no limit."""
    limit, body = options.output_limit(), options.fields
    is_anthropics = api is ANTHROPIC or "anthropic_version" in body
    if limit is None and is_anthropics and body.get("max_tokens") == 0:
        return 0  # This only fills the prompt cache. Other servers may take 0 for no limit.
    if limit is None and _COMPLETION_MODELS.match(str(body.get("model"))):
        return _DEFAULT_OF_COMPLETIONS
    return limit


def lowest_limit(api: Api, options: Options) -> int | None:
    """The lowest limit that the provider accepts. None if the request must be sent as it is."""
    limit = output_limit(api, options)
    if limit == 0 or (limit is None and not api.limit):
        return None
    return options.lowest_limit(responses_api=api is RESPONSES)


def with_output_limit(
    api: Api, host: str, path: str, body: Mapping[str, Any], limit: int
) -> dict[str, Any]:
    """A copy of the body with its limit set, or lowered as far as the provider accepts."""
    options = Options(body)
    lowest, current = lowest_limit(api, options), output_limit(api, options)
    if lowest is None:
        return dict(body)
    limit = max(limit, lowest)
    if current is not None and current <= limit:
        return dict(body)
    if options.output_limit():
        return with_limit(body, limit)  # The name that the request uses is known to work.
    holder, _, name = api.limit.rpartition(".")
    if holder:
        holder = snake_case(holder) if snake_case(holder) in body else holder
        others = body.get(holder) or {}
        return {**body, holder: {**others, name: limit}}
    if api is OPENAI_CHAT and _takes_the_newer_name(host, path, text_at(body, "model")):
        name = "max_completion_tokens"
    return {**body, name: limit}


def kept_input(body: object) -> str:
    """The field that has the provider add input that it keeps, of unknown size; else ""."""
    if "item_reference" in values_at(body, "input.type"):
        return "item_reference"
    if any(values_at(body, *_KEPT_INPUT)):
        return next(path for path in _KEPT_INPUT if any(values_at(body, path)))
    return ""


def _takes_the_newer_name(host: str, path: str, model: str) -> bool:
    # Azure serves other makers' models too, but not on this host or under this path.
    is_azures_openai = ".openai.azure." in host or is_deployment("", path)
    return "api.openai.com" in host or is_azures_openai or bool(_REASONING_MODELS.search(model))
