"""What a request's options say of its cost, in a wire body and a framework's keywords alike.

Names are matched in any letter case, at the top and inside each of NESTED.
"""

import math
from collections.abc import Mapping
from typing import Any

from .estimate import Content
from .extras import BACKGROUND, OPTIONS_WITH_EXTRAS, WEB_SEARCH
from .fields import amount, fields_of, snake_case, text_at, values_at

LIMITS = (
    *("max_tokens", "max_completion_tokens", "max_output_tokens", "num_predict"),
    *("max_new_tokens", "max_tokens_to_sample", "max_gen_len", "max_token_count"),
)
NESTED = frozenset(
    {
        *("extra_body", "model_kwargs", "additional_kwargs", "options", "parameters", "config"),
        *("generation_config", "inference_config", "text_generation_config", "pipeline_kwargs"),
        *("additional_model_request_fields", "thinking", "reasoning_config", "thinking_config"),
        *("image_generation_config", "thinking_dict"),
    }
)
_CHOICES = (
    *("n", "best_of", "candidate_count", "num_generations", "num_return_sequences"),
    *("sample_count", "number_of_images"),
)
MODELS = ("model", "model_name", "model_id", "repo_id", "azure_deployment")
_LOWEST_ON_THE_RESPONSES_API = 16

# Lists of messages. Each message costs a few tokens beyond its text.
_MESSAGES = frozenset({"messages", "contents", "input", "chat_history"})
# Text and content blocks, which may hold media.
_CONTENT = frozenset(
    {
        *("prompt", "inputs", "texts", "message", "content", "instances", "requests", "suffix"),
        *("system", "system_instruction", "instructions", "preamble", "documents", "prediction"),
    }
)
# JSON that is billed as it stands.
_SCHEMAS = frozenset(
    {
        *("tools", "functions", "tool_config", "response_format", "response_schema", "text"),
        *("response_json_schema", "output_config", "output_format", "format", "guided_json"),
    }
)
# Settings that are not billed as input. In a wire body, every other field is taken to be.
_SETTINGS = frozenset(
    {
        *LIMITS,
        *_CHOICES,
        *MODELS,
        *("stream", "stream_options", "stop", "stop_sequences", "logit_bias", "include"),
        *("user", "metadata", "request_metadata", "labels", "safety_identifier", "store"),
        *("service_tier", "performance_config", "prompt_cache_key", "prompt_cache_retention"),
        *("safety_settings", "guardrail_config", "anthropic_version", "anthropic_beta"),
        *("encoding_format", "embedding_types", "input_type", "task_type", "keep_alive"),
        *("provider", "reasoning_effort", "cache_control", "type", "truncate", "usage"),
    }
)
_DEEPEST = 4
_OF_A_SERVICE = ("api_key", "api_token", "credentials", "project", "region_name")


class Options:
    """A wire body, a call's keywords or a model's fields."""

    def __init__(self, source: Any) -> None:
        self._fields = fields_of(source)
        self._given = _options_in(self._fields)

    def output_limit(self) -> int | None:
        """The largest output limit named, as it is not known which one wins."""
        limit = self._largest(LIMITS)
        for fallback in self._fallbacks():
            limit = max(limit, Options(fallback)._largest(LIMITS))
        return limit or None

    def fallback_models(self) -> tuple[str, ...]:
        """The models that Anthropic may try next, each billed apart; "" for one it chooses."""
        return tuple(text_at(fallback, "model") for fallback in self._fallbacks())

    def choices(self) -> int:
        """How many outputs the request asks for. Each can be as long as the output limit."""
        prompts: Any = self._fields.get("prompt")
        # The completions API answers each prompt of a list. A list of numbers is one prompt.
        several = isinstance(prompts, list) and prompts and not isinstance(prompts[0], int)
        return (self._largest(_CHOICES) or 1) * (len(prompts) if several else 1)

    def lowest_limit(self, responses_api: bool = False) -> int:
        """The lowest output limit that the provider accepts. It must exceed a thinking budget."""
        budget = self._largest(("budget_tokens",))
        for name, value in self._given:
            if name == "reasoning":  # OpenRouter calls the budget `reasoning.max_tokens`.
                budget = max(budget, Options(value)._largest(("max_tokens", "budget_tokens")))
        for fallback in self._fallbacks():
            budget = max(budget, Options(fallback)._largest(("budget_tokens",)))
        return max(budget + 1, _LOWEST_ON_THE_RESPONSES_API if responses_api else 1)

    def thinking_budget(self) -> int:
        """How much of the output limit may go on thinking, where the request says; else 0."""
        return max(self.lowest_limit() - 1, self._largest(("thinking_budget",)))

    def add_all_input(self, content: Content) -> None:
        """Add all of a wire body that may be billed as input."""
        content.note_caching(self._fields)
        for name, value in self._given:
            if name in _SETTINGS:
                continue
            if name in _MESSAGES and isinstance(value, list):
                _add_messages(content, value)
            elif name in _SCHEMAS:
                _add_schema(content, value)
            elif name in WEB_SEARCH or (name == BACKGROUND and value is True):
                content.extras.append((name, value))
            elif name == "query" and isinstance(self._fields.get("documents"), list):
                # A reranker reads the query again with each document.
                content.add([value] * len(self._fields["documents"]))
            elif not isinstance(value, (int, float)):
                content.add({name: value} if name == "images" else value)

    def add_known_input(self, content: Content) -> None:
        """Add the options that are known to be billed as input.

        A framework's options also hold clients, keys and addresses, which are never sent as input.
        """
        content.note_caching(self._fields)
        self.note_extras(content)
        for name, value in self._given:
            if name in _SCHEMAS and value:
                _add_schema(content, value)
            elif name in _CONTENT:
                content.add(value)

    def note_extras(self, content: Content) -> None:
        """Note what these options add to the bill beside plain tokens."""
        content.extras += [
            (name, value) for name, value in self._given if name in OPTIONS_WITH_EXTRAS
        ]

    def _fallbacks(self) -> list[Any]:
        return values_at([value for name, value in self._given if name == "fallbacks"], "")

    def _largest(self, names: tuple[str, ...]) -> int:
        """The largest count among the options of these names; 0 if none is set."""
        counts = [amount(value) or 0 for name, value in self._given if name in names]
        return math.ceil(max(counts, default=0))


def model_name(options: Any) -> str:
    return text_at(options, *MODELS)


def with_limit(options: Mapping[str, Any], limit: int) -> dict[str, Any]:
    """A copy in which no output limit that is set is above `limit`."""
    copy = dict(options)
    for key, value in options.items():
        if snake_case(key) in LIMITS and value:
            # Ollama takes a negative limit for none.
            copy[key] = min(limit, math.ceil(amount(value) or limit))
        elif key == "fallbacks" and isinstance(value, list):
            copy[key] = [
                with_limit(each, limit) if isinstance(each, Mapping) else each for each in value
            ]
        elif snake_case(key) in NESTED and isinstance(value, Mapping):
            copy[key] = with_limit(value, limit)
    return copy


def _add_messages(content: Content, messages: list[Any]) -> None:
    for message in messages:
        if isinstance(message, Mapping):
            content.messages += 1
            content.add_message(message)
        else:
            content.add(message)


def _add_schema(content: Content, value: Any) -> None:
    content.add_schema(value)
    for tool in value if isinstance(value, list) else ():
        content.note_caching(tool)


def _options_in(fields: Mapping[str, Any], depth: int = 0) -> list[tuple[str, Any]]:
    """The name and value of each option that is set. A name may come more than once."""
    found = []
    for key, value in fields.items():
        if value is None:
            continue
        name = snake_case(key)
        if name not in NESTED or isinstance(value, str | list):
            found.append((name, value))
        elif depth < _DEEPEST:
            found += _options_in(fields_of(value), depth + 1)
    return found


def is_remote(model: object) -> bool:
    """Whether a framework's model has the settings of a service, and so does not run locally."""
    fields = fields_of(model)
    return any(value and snake_case(name).endswith(_OF_A_SERVICE) for name, value in fields.items())
