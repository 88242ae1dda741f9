"""The methods through which an embedding model sends its requests."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

from llama_index.core.embeddings import MultiModalEmbedding
from llama_index.core.instrumentation import get_dispatcher  # type: ignore[attr-defined]
from wrapt import FunctionWrapper

from . import patching
from .models import family_of
from .patching import Function, owner_of

# What a model calls for each request, once it has looked in its `embeddings_cache`.
REQUEST_METHODS = (
    "_get_query_embedding",
    "_get_text_embedding",
    "_get_text_embeddings",
    "_get_image_embedding",
    "_get_image_embeddings",
)
IMAGE_METHODS = (
    *("get_image_embedding", "get_image_embedding_batch"),
    *("aget_image_embedding", "aget_image_embedding_batch"),
)
OPENAI_CLIENT_GETTERS = ("_get_client", "_get_aclient")


class _Metered(FunctionWrapper):  # type: ignore[misc,type-arg,unused-ignore]
    """It binds as the method does, static or not, and has its attributes, such as `cache_clear`."""


@cache
def make_image_methods_spans() -> None:
    """Unlike the methods that embed text, those for images are not spans of their own."""
    for name in IMAGE_METHODS:
        if name in vars(MultiModalEmbedding):
            method = vars(MultiModalEmbedding)[name]
            setattr(MultiModalEmbedding, name, get_dispatcher().span(method))


def wrap_request_methods(cls: type, send: Function, asend: Function) -> None:
    """Each wrapper is given the sync method's name, and then what `wrapt` gives a wrapper."""
    for name in REQUEST_METHODS:
        _wrap_request_method(cls, name, partial(send, name))
        _wrap_request_method(cls, f"_a{name[1:]}", partial(asend, name))


def _wrap_request_method(cls: type, name: str, wrapper: Function) -> None:
    owner = owner_of(cls, name)
    # The base classes only call the sync method for one input, which is wrapped itself.
    if owner is None or owner.__name__ in ("BaseEmbedding", "MultiModalEmbedding"):
        return
    with patching.lock:
        method = vars(owner)[name]
        if type(method) is not _Metered:
            setattr(owner, name, _Metered(method, wrapper))


def cache_misses(method: Any) -> int | None:
    """How often a method with `lru_cache` has really run; None if it has no such cache."""
    # A static method keeps the cached function one level down.
    for layer in (method, getattr(method, "__func__", None)):
        if hasattr(layer, "cache_info"):
            return getattr(layer.cache_info(), "misses", None)  # type: ignore[union-attr]
    return None


def hear_openai_replies(model: object, listener: Callable[[object], None]) -> None:
    """The class drops the usage of each reply."""
    if family_of(model) == "OpenAIEmbedding":
        for getter, heard in zip(OPENAI_CLIENT_GETTERS, (_heard, _aheard), strict=True):
            wrap_create = partial(heard, listener)
            patching.wrap(owner_of(type(model), getter), getter, partial(_getting, wrap_create))


def _getting(wrap_create: Callable[[Function], Function], get_client: Function) -> Function:
    def get_heard_client(model: object) -> object:
        client = get_client(model)
        patching.wrap(client, "embeddings.create", wrap_create)
        return client

    return get_heard_client


def _heard(listener: Callable[[object], None], create: Function) -> Function:
    def heard(*args: object, **kwargs: object) -> object:
        reply = create(*args, **kwargs)
        listener(reply)
        return reply

    return heard


def _aheard(listener: Callable[[object], None], create: Function) -> Function:
    async def heard(*args: object, **kwargs: object) -> object:
        reply = await create(*args, **kwargs)
        listener(reply)
        return reply

    return heard
