"""Every patch of LlamaIndex. `install` also adds one span handler to its root dispatcher."""

from collections.abc import Callable
from functools import partial

from llama_index_instrumentation import get_dispatcher

from .._meter.patching import Patch, Patches
from . import _agents, _question, _runs, _swallowing, _workers
from ._spans import SpanListener

_LLM = ("llama_index.core.base.llms.base", "BaseLLM")
_STRUCTURED = ("llama_index.core.llms.llm", "LLM")
_TEXT = ("llama_index.core.base.embeddings.base", "BaseEmbedding")
_IMAGE = ("llama_index.core.embeddings.multi_modal_base", "MultiModalEmbedding")
_CHAT = ("llama_index.core.chat_engine.types", "StreamingAgentChatResponse")
_TOOLS = ("llama_index.core.llms.function_calling", "FunctionCallingLLM")
_AGENT = ("llama_index.core.agent.workflow.base_agent", "BaseWorkflowAgent")
_AGENTS = ("llama_index.core.agent.workflow.multi_agent_workflow", "AgentWorkflow")
_ASKING = (
    ("llama_index.core.agent.workflow.function_agent", "FunctionAgent"),
    ("llama_index.core.agent.workflow.react_agent", "ReActAgent"),
)
_PIPELINE = ("llama_index.core.ingestion.pipeline", "IngestionPipeline")


def _in_subclasses(
    base: tuple[str, str], wrapper: Callable[..., object], *names: str
) -> list[Patch]:
    return [Patch(*base, name, partial(wrapper, name), in_subclasses=True) for name in names]


PATCHES = Patches(
    *_in_subclasses(_LLM, _runs.call, "chat", "complete", "stream_chat", "stream_complete"),
    *_in_subclasses(_LLM, _runs.acall, "achat", "acomplete", "astream_chat", "astream_complete"),
    # Some classes send these without calling `chat`, and fire no event.
    *_in_subclasses(_STRUCTURED, _runs.call, "structured_predict", "stream_structured_predict"),
    *_in_subclasses(_STRUCTURED, _runs.acall, "astructured_predict", "astream_structured_predict"),
    # An embedding model's public methods fire the events, and look in its `embeddings_cache`.
    *_in_subclasses(
        _TEXT, _runs.embed, "get_query_embedding", "get_text_embedding", "get_text_embedding_batch"
    ),
    *_in_subclasses(
        _TEXT,
        _runs.aembed,
        "aget_query_embedding",
        "aget_text_embedding",
        "aget_text_embedding_batch",
    ),
    *_in_subclasses(_IMAGE, _runs.embed, "get_image_embedding", "get_image_embedding_batch"),
    *_in_subclasses(_IMAGE, _runs.aembed, "aget_image_embedding", "aget_image_embedding_batch"),
    # They call these for each request.
    *_in_subclasses(
        _TEXT, _runs.call, "_get_query_embedding", "_get_text_embedding", "_get_text_embeddings"
    ),
    *_in_subclasses(_TEXT, _runs.acall, "_aget_query_embedding", "_aget_text_embedding"),
    *_in_subclasses(_TEXT, _runs.acall_in_a_batch, "_aget_text_embeddings"),
    *_in_subclasses(_IMAGE, _runs.call, "_get_image_embedding", "_get_image_embeddings"),
    *_in_subclasses(_IMAGE, _runs.acall, "_aget_image_embedding", "_aget_image_embeddings"),
    *(Patch(*each, "run", _agents.run) for each in (_AGENT, _AGENTS)),
    *(Patch(*each, "_init_context", _agents.start) for each in (_AGENT, _AGENTS)),
    *(
        Patch(*each, name, _agents.step)
        for each in (_AGENT, _AGENTS)
        for name in ("run_agent_step", "parse_agent_output", "call_tool")
    ),
    *(Patch(*each, "_call_tool", _agents.call_tool) for each in (_AGENT, _AGENTS)),
    Patch(*_AGENT, "take_step", _agents.take_step, in_subclasses=True),
    *(Patch(*each, "_get_response", _agents.ask) for each in _ASKING),
    *(Patch(*each, "_get_streaming_response", _agents.ask) for each in _ASKING),
    Patch(*_TOOLS, "_prepare_chat_with_tools", _question.forbid_tools, in_subclasses=True),
    *(
        Patch(module, "", "generate_structured_response", _agents.format_answer)
        for module, _ in (_AGENT, _AGENTS)
    ),
    Patch(*_PIPELINE, "run", _workers.run),
    Patch(*_PIPELINE, "arun", _workers.arun),
    Patch(*_CHAT, "response_gen", _swallowing.read_chat),
    Patch(*_CHAT, "async_response_gen", _swallowing.aread_chat),
    Patch("workflows.handler", "WorkflowHandler", "stop_event_result", _swallowing.await_workflow),
    Patch(
        "llama_index.core.extractors.interface",
        "BaseExtractor",
        "_aextract_with_retry",
        _swallowing.extract,
    ),
    if_missing="calls through it may be miscounted, or a refusal may be lost.",
)


def install() -> None:
    PATCHES.install()
    get_dispatcher().add_span_handler(SpanListener())
