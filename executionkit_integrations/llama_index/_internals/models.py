"""What the classes of LlamaIndex's providers send, and when."""

from collections.abc import Iterable, Mapping
from functools import lru_cache
from typing import Any

from .patching import owner_of

# Where `structured_predict` calls its client without firing an event: sync, then async.
EVENTLESS_METHODS = {
    "OpenAIResponses": [("_client.responses.parse", "_aclient.responses.parse")],
    "Anthropic": [("_client.beta.messages.parse", "_aclient.beta.messages.parse")],
    "GoogleGenAI": [
        ("_client.models.generate_content", "_client.aio.models.generate_content"),
        ("_client.models.generate_content_stream", "_client.aio.models.generate_content_stream"),
    ],
}
ANTHROPIC_STREAMS = ("_client.messages.create", "_aclient.messages.create")

_FAMILIES = (
    *("OpenAI", "OpenAIResponses", "Anthropic", "GoogleGenAI", "BedrockConverse", "Ollama"),
    *("LangChainLLM", "StructuredLLM", "CustomLLM", "OpenAIEmbedding"),
)
_UUID_SUFFIX = 37


@lru_cache(maxsize=512)
def _family(cls: type) -> str:
    ours = (base for base in cls.__mro__ if base.__module__.startswith("llama_index."))
    return next((base.__name__ for base in ours if base.__name__ in _FAMILIES), "")


def family_of(model: object) -> str:
    """The integration class that a model is or extends, known without importing it."""
    return _family(model.__class__)  # type: ignore[arg-type]


def method_of(span_id: str) -> str:
    """A span's id is `Class.method-uuid`."""
    return span_id[:-_UUID_SUFFIX].rpartition(".")[2]


def is_unknown_method(model: object, span_id: str) -> bool:
    """Whether a span runs a method that neither LlamaIndex's core nor a known class defines."""
    owner = owner_of(type(model), method_of(span_id)) or object
    return owner.__name__ != _family(owner) and not owner.__module__.startswith("llama_index.core")


def sent_options(model: Any, kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """The options that a call with these keyword arguments will send."""
    options: dict[str, Any]
    match family_of(model):
        case "OpenAI" | "OpenAIResponses":
            options = model._get_model_kwargs(**kwargs)
        case "Anthropic" | "BedrockConverse":
            options = model._get_all_kwargs(**kwargs)
        case "GoogleGenAI":
            config = {**(model._generation_config or {}), **kwargs.get("generation_config", {})}
            options = {"tools": kwargs.get("tools")} | {k: v for k, v in config.items() if v}
        case "Ollama":
            options = {"tools": kwargs.get("tools"), **model.additional_kwargs}
        case _:
            options = dict(kwargs)
    return options


def sends_before_it_is_read(model: object, method: str) -> bool:
    """Whether a stream that nobody reads has been paid for. If unknown, it may have been."""
    family = family_of(model)
    return family in ("Anthropic", "") or (family == "BedrockConverse" and method[0] != "a")


def langchain_callbacks_of(model: Any) -> Iterable[Any]:
    callbacks = getattr(model._llm, "callbacks", None)
    return getattr(callbacks, "handlers", callbacks) or ()
