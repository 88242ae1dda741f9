"""The methods through which an embedding model sends its requests."""

from collections.abc import Callable
from typing import Any

from llama_index.core.embeddings import MultiModalEmbedding

from .patching import owner_of

# What an embedding model calls for each request, once it has looked in its cache.
EMBEDDING_REQUESTS = (
    "_get_query_embedding",
    "_get_text_embedding",
    "_get_text_embeddings",
    "_get_image_embedding",
    "_get_image_embeddings",
)
IMAGE_METHODS = tuple(f"{a}get_image_embedding{end}" for a in ("", "a") for end in ("", "_batch"))
OPENAI_CLIENT_GETTERS = ("_get_client", "_get_aclient")


def make_image_methods_spans(span: Callable[[Any], Any]) -> None:
    """Unlike the methods that embed text, those for images are not spans of their own."""
    for name in IMAGE_METHODS:
        setattr(MultiModalEmbedding, name, span(vars(MultiModalEmbedding)[name]))


def only_calls_another(cls: type, name: str) -> bool:
    """The base classes embed a batch, or embed async, by calling the method for one input."""
    owner = owner_of(cls, name)
    return owner is not None and owner.__name__ in ("BaseEmbedding", "MultiModalEmbedding")
