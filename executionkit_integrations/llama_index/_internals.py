"""All that leans on the internals of LlamaIndex and of its providers' clients.

Each wrapper here passes a call straight through unless a handler counts it.
tests/llama_index/test_internals.py fails when one of these assumptions stops holding.
"""

import sys
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import lru_cache, reduce, wraps
from traceback import walk_tb
from types import AsyncGeneratorType, FrameType, GeneratorType
from typing import Any, Generic, TypeVar

from llama_index.core.base.response.schema import AsyncStreamingResponse, StreamingResponse
from llama_index.core.embeddings import MultiModalEmbedding

T = TypeVar("T")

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
_PARSING_MODULES = ("llama_index.llms.", "openai.lib._parsing", "anthropic.lib._parse")
_STREAM_TYPES = (GeneratorType, AsyncGeneratorType)
_STREAMED_RESPONSES = (StreamingResponse, AsyncStreamingResponse)
# These can wait for another thread: the helper that runs async code, and a chat engine's reader.
ASYNC_HELPER = ("llama_index.core.async_utils", "asyncio_run")
CHAT_READER = ("llama_index.core.chat_engine.types", "response_gen")
_UUID_SUFFIX = 37
_MARK = "_executionkit_wrapper"
_wrapping = threading.RLock()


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
    owner = _owner(type(model), method_of(span_id)) or object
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


def make_image_methods_spans(span: Callable[[Any], Any]) -> None:
    """Unlike the methods that embed text, those for images are not spans of their own."""
    for name in IMAGE_METHODS:
        setattr(MultiModalEmbedding, name, span(vars(MultiModalEmbedding)[name]))


def only_calls_another(cls: type, name: str) -> bool:
    """The base classes embed a batch, or embed async, by calling the method for one input."""
    owner = _owner(cls, name)
    return owner is not None and owner.__name__ in ("BaseEmbedding", "MultiModalEmbedding")


def _owner(cls: type, name: str) -> type | None:
    return next((base for base in cls.__mro__ if name in vars(base)), None)


def wrap_method(cls: type, name: str, wrapper_for: Callable[[Any], Any]) -> None:
    """Wrap a method once, in the class that defines it. The wrapper gets the raw attribute."""
    with _wrapping:
        owner = _owner(cls, name)
        if owner and not hasattr(original := vars(owner)[name], _MARK):
            setattr(owner, name, _marked(wrapper_for(original), original))


def wrap_client(root: object, path: str, wrapper_for: Callable[[Any], Any]) -> None:
    """Wrap a method once, on this one client object, if it has it."""
    *parents, name = path.split(".")
    owner = reduce(lambda found, parent: getattr(found, parent, None), parents, root)
    with _wrapping:
        if (original := getattr(owner, name, None)) and _MARK not in dir(original):
            setattr(owner, name, _marked(wrapper_for(original), original))


def _marked(wrapper: Any, original: Any) -> Any:
    setattr(wraps(original)(wrapper), _MARK, True)
    return wrapper


def stream_in(result: Any) -> Any:
    """The generator that a method returned, as it is or inside an engine's response."""
    if type(result) in _STREAMED_RESPONSES:
        result = result.response_gen
    return result if type(result) in _STREAM_TYPES else None


def is_running(stream: Any) -> bool:
    return bool(getattr(stream, "gi_running", False) or getattr(stream, "ag_running", False))


class StreamNotes(Generic[T]):
    """A note for each generator, which the code that runs inside it can find.

    A generator has no context of its own, so only the call stack shows that code is inside one.
    """

    def __init__(self) -> None:
        # By the id of its frame. Keeping the frame itself would keep the generator's locals.
        self.by_frame: dict[int, tuple[weakref.ref[Any], T]] = {}

    def add(self, stream: Any, note: T) -> None:
        """The first note on a generator stays."""
        if (frame := _frame_of(stream)) is None or self._on(frame):
            return
        key = id(frame)

        def forget(reference: object) -> None:
            if self.by_frame.get(key, (None,))[0] is reference:
                self.by_frame.pop(key, None)

        self.by_frame[key] = (weakref.ref(stream, forget), note)

    def around_here(self) -> list[T]:
        """Innermost first."""
        notes = []
        frame: FrameType | None = sys._getframe() if self.by_frame else None
        while frame:
            if id(frame) in self.by_frame and (note := self._on(frame)):
                notes.append(note)
            frame = frame.f_back
        return notes

    def _on(self, frame: FrameType) -> T | None:
        found = self.by_frame.get(id(frame))
        # The id of a closed generator's frame is given out again.
        return found[1] if found and _frame_of(found[0]()) is frame else None


def _frame_of(stream: Any) -> FrameType | None:
    return getattr(stream, "gi_frame", None) or getattr(stream, "ag_frame", None)


def is_loop_held_up(thread: int) -> bool:
    """Whether this thread's event loop stands still while sync code waits for another thread."""
    frame, callee = sys._current_frames().get(thread), ""
    while frame:
        function = (frame.f_globals.get("__name__", ""), frame.f_code.co_name)
        # The helper either waits on a future, or else runs a loop on this very thread.
        if function == CHAT_READER or (function == ASYNC_HELPER and "concurrent" in callee):
            return True
        frame, callee = frame.f_back, function[0]
    return False


def replies_lost_to(error: BaseException) -> Iterator[Any]:
    """A reply that is cut short or will not parse is paid for, yet only the traceback has it."""
    for frame, _ in walk_tb(error.__traceback__):
        if frame.f_globals.get("__name__", "").startswith(_PARSING_MODULES):
            yield frame.f_locals.get("response")


def ended_a_run_unawaited(error: BaseException) -> bool:
    """Whether a workflow's error has stayed inside the workflow's own tasks."""
    frames = (frame for frame, _ in walk_tb(error.__traceback__))
    outermost = next(frames, None)
    if outermost is None or outermost.f_code.co_name == "__await__":
        return False
    return bool(outermost.f_globals.get("__name__", "").startswith("workflows."))
