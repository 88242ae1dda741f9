"""What the classes of LlamaIndex's providers send, and when."""

import sys
from collections.abc import Mapping
from functools import lru_cache
from typing import Any

from .patching import owner_of

# The private method with which each class merges its own options with those of a call.
_OPTIONS_METHODS = {
    "OpenAI": "_get_model_kwargs",
    "OpenAIResponses": "_get_model_kwargs",
    "Anthropic": "_get_all_kwargs",
    "BedrockConverse": "_get_all_kwargs",
    "Cohere": "_get_all_kwargs",
    "MistralAI": "_get_all_kwargs",
}
_PROVIDERS = (*_OPTIONS_METHODS, "GoogleGenAI", "Ollama")
_FAMILIES = (*_PROVIDERS, "LangChainLLM", "StructuredLLM", "CustomLLM", "OpenAIEmbedding")
_UUID_SUFFIX_LENGTH = 37


def family_of(model: object) -> str:
    """The class of LlamaIndex's that a model is or extends, known without importing it."""
    return _family(model.__class__)  # type: ignore[arg-type]


@lru_cache(maxsize=512)
def _family(cls: type) -> str:
    theirs = (base for base in cls.__mro__ if base.__module__.startswith("llama_index."))
    return next((base.__name__ for base in theirs if base.__name__ in _FAMILIES), "")


def is_known_provider(model: object) -> bool:
    return family_of(model) in _PROVIDERS


def is_deployment(model: object) -> bool:
    """Whether it asks Azure for a deployment, whose name need not be that of its model."""
    return "engine" in getattr(model, "__dict__", ())


def aliases_of(model: object) -> tuple[object, ...]:
    """The names that a class sends in place of its model's."""
    return tuple(vars(model).get(name) for name in ("engine", "application_inference_profile_arn"))


def method_of(span_id: str) -> str:
    """A span's id is `Class.method-uuid`."""
    return span_id[:-_UUID_SUFFIX_LENGTH].rpartition(".")[2]


def is_unknown_method(model: object, method: str) -> bool:
    """Whether neither LlamaIndex's core nor a class that we know defines this method."""
    owner = owner_of(type(model), method) or object
    return owner.__name__ != _family(owner) and not owner.__module__.startswith("llama_index.core")


def sent_options(model: Any, kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """The options that a call with these keyword arguments will send.

    Raises:
        Exception: If the class no longer works as we know it.
    """
    family = family_of(model)
    if family == "GoogleGenAI":
        config = {**(model._generation_config or {}), **kwargs.get("generation_config", {})}
        return {"tools": kwargs.get("tools")} | {k: v for k, v in config.items() if v}
    if family == "Ollama":
        return {"tools": kwargs.get("tools"), **model.additional_kwargs}
    options = dict(kwargs)
    if family in _OPTIONS_METHODS:
        options = dict(getattr(model, _OPTIONS_METHODS[family])(**kwargs))
    # The SDK lays `extra_body` over the other options.
    options.update(options.pop("extra_body", None) or {})
    if family == "BedrockConverse":
        options["thinking"] = model.thinking or options.get("thinking")
        # The class joins its own inferenceConfig and the user's by adding their numbers.
        extra_tokens = (options.get("inferenceConfig") or {}).get("maxTokens", 0)
        options["max_tokens"] += extra_tokens
    return options


def sends_before_it_is_read(model: object, method: str) -> bool:
    """Whether a stream that nobody reads has been paid for. If unknown, it may have been."""
    family = family_of(model)
    if family == "BedrockConverse" and method.startswith("a"):
        # Without aioboto3, a thread sends the request at once.
        utils = sys.modules.get("llama_index.llms.bedrock_converse.utils")
        return not getattr(utils, "HAS_AIOBOTO3", False)
    return family in ("Anthropic", "BedrockConverse", "MistralAI", "")


def provider_reply(response: object, family: str) -> object:
    """The provider's reply or stream event in a response, in the shape that the provider sent."""
    raw = getattr(response, "raw", None)
    if family == "MistralAI":
        return getattr(raw, "data", raw)
    if family == "GoogleGenAI" and isinstance(raw, dict):
        return {"candidates": [], **raw}  # The class moves the candidate's fields to the top.
    return raw
