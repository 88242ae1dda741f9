"""What a request's options say of its cost, in a wire body and a framework's keywords alike.

Names are matched in snake or camel case, at the top and inside each of _NESTED.
"""

import math
from collections.abc import Mapping
from typing import Any

from .estimate import Content
from .extras import OPTIONS_WITH_EXTRAS, WEB_SEARCH
from .fields import amount, fields_of, snake_case, text_at, values_at

LIMITS = (
    *("max_tokens", "max_completion_tokens", "max_output_tokens", "num_predict"),
    *("max_new_tokens", "max_tokens_to_sample", "max_gen_len", "max_token_count"),
)
MODELS = ("model", "model_name", "model_id", "repo_id", "azure_deployment")
_NESTED = {
    *("extra_body", "model_kwargs", "additional_kwargs", "options", "parameters", "config"),
    *("generation_config", "inference_config", "text_generation_config", "pipeline_kwargs"),
    *("additional_model_request_fields", "thinking", "reasoning_config", "thinking_config"),
    *("image_generation_config", "thinking_dict"),
}
_CHOICES = (
    *("n", "best_of", "candidate_count", "num_generations", "num_return_sequences"),
    *("sample_count", "number_of_images"),
)
_LIMITS_OF_ANY_ATTEMPT = (*LIMITS, *(f"fallbacks.{name}" for name in LIMITS))
# The thinking budgets that an output limit must exceed. `reasoning` is OpenRouter's.
_BUDGETS = (
    *("budget_tokens", "fallbacks.thinking.budget_tokens"),
    *("reasoning.max_tokens", "reasoning.budget_tokens"),
)
_LOWEST_ON_THE_RESPONSES_API = 16

# Lists of messages. Each message costs a few tokens beyond its text.
_MESSAGES = {"messages", "contents", "input", "chat_history"}
# Text and content blocks, which may hold media.
_CONTENT = {
    *("prompt", "inputs", "texts", "message", "content", "instances", "requests", "suffix"),
    *("system", "system_instruction", "instructions", "preamble", "documents", "prediction"),
}
# JSON that is billed as it stands.
_SCHEMAS = {
    *("tools", "functions", "tool_config", "response_format", "response_schema", "text"),
    *("response_json_schema", "output_config", "output_format", "format", "guided_json"),
}
# Settings that are not billed as input. In a wire body, every other field is taken to be.
_SETTINGS = {
    *(*LIMITS, *_CHOICES, *MODELS, *WEB_SEARCH, "plugins"),
    *("stream", "stream_options", "stop", "stop_sequences", "logit_bias", "include"),
    *("user", "metadata", "request_metadata", "labels", "safety_identifier", "store"),
    *("service_tier", "performance_config", "prompt_cache_key", "prompt_cache_retention"),
    *("safety_settings", "guardrail_config", "anthropic_version", "anthropic_beta"),
    *("encoding_format", "embedding_types", "input_type", "task_type", "keep_alive"),
    *("provider", "reasoning_effort", "cache_control", "type", "truncate", "usage"),
}
_DEEPEST = 4
_OF_A_SERVICE = ("api_key", "api_token", "credentials", "project", "region_name")


class Options:
    """A wire body, a call's keywords or a model's fields."""

    def __init__(self, source: Any) -> None:
        self.fields = fields_of(source)
        self._given: dict[str, list[Any]] = {}  # A name may come in several of the nested places.
        self._gather(self.fields, depth=0)

    def output_limit(self) -> int | None:
        """The largest output limit named, as it is not known which one wins."""
        return self._largest(*_LIMITS_OF_ANY_ATTEMPT) or None

    def fallback_models(self) -> tuple[str, ...]:
        """The models that Anthropic may try next, each billed apart; "" for one it chooses."""
        return tuple(text_at(each, "model") for each in values_at(self._given, "fallbacks"))

    def choices(self) -> int:
        """How many outputs the request asks for. Each can be as long as the output limit."""
        prompts: Any = self.fields.get("prompt")
        # The completions API answers each prompt of a list. A list of numbers is one prompt.
        several = isinstance(prompts, list) and prompts and not isinstance(prompts[0], int)
        return (self._largest(*_CHOICES) or 1) * (len(prompts) if several else 1)

    def lowest_limit(self, responses_api: bool = False) -> int:
        """The lowest output limit that the provider accepts."""
        above_the_budget = self._largest(*_BUDGETS) + 1
        return max(above_the_budget, _LOWEST_ON_THE_RESPONSES_API if responses_api else 1)

    def thinking_budget(self) -> int:
        """How much of the output limit may go on thinking, where the request says; else 0."""
        return self._largest(*_BUDGETS, "thinking_budget")

    def add_all_input(self, content: Content) -> None:
        """Add all of a wire body that may be billed as input."""
        content.note_caching(self.fields)
        self.note_extras(content)
        for name, values in self._given.items():
            for value in () if name in _SETTINGS else values:
                if name in _MESSAGES and isinstance(value, list):
                    content.add_messages(value)
                elif name in _SCHEMAS:
                    content.add_schema(value)
                elif name == "query":  # A reranker reads the query again with each document.
                    documents = values_at(self.fields, "documents", "passages")
                    content.add([value] * max(len(documents), 1))
                elif not isinstance(value, (int, float)):
                    content.add({name: value} if name == "images" else value)

    def add_known_input(self, content: Content) -> None:
        """Add the options that are known to be billed as input.

        A framework's options also hold clients, keys and addresses, which are never sent as input.
        """
        content.note_caching(self.fields)
        self.note_extras(content)
        for name, values in self._given.items():
            for value in values:
                if name in _SCHEMAS and value:
                    content.add_schema(value)
                elif name in _CONTENT:
                    content.add(value)

    def note_extras(self, content: Content) -> None:
        """Note what these options add to the bill beside plain tokens."""
        if names := self._given.keys() & OPTIONS_WITH_EXTRAS:
            content.extras.append({name: self._given[name] for name in names})

    def _gather(self, source: Any, depth: int) -> None:
        for key, value in fields_of(source).items():
            if value is None:
                continue
            name = snake_case(key)
            if name not in _NESTED or isinstance(value, (str, list)):
                self._given.setdefault(name, []).append(value)
            elif depth < _DEEPEST:
                self._gather(value, depth + 1)

    def _largest(self, *paths: str) -> int:
        """The largest count at these paths; 0 if none is set."""
        counts = filter(None, map(amount, values_at(self._given, *paths)))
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
        elif snake_case(key) in _NESTED and isinstance(value, Mapping):
            copy[key] = with_limit(value, limit)
    return copy


def is_remote(model: object) -> bool:
    """Whether a framework's model has the settings of a service, and so does not run locally."""
    fields = fields_of(model)
    return any(value and snake_case(name).endswith(_OF_A_SERVICE) for name, value in fields.items())
