"""Every patch of LlamaIndex. `install` also adds one span handler to its root dispatcher."""

from functools import partial

from llama_index_instrumentation import get_dispatcher

from .._meter.patching import Patches
from .._meter.wrapped import around
from . import _agents, _question, _runs, _swallowing, _workers
from ._spans import SpanListener

_LLM = [("llama_index.core.base.llms.base", "BaseLLM")]
_STRUCTURED = [("llama_index.core.llms.llm", "LLM")]
_TOOLS = [("llama_index.core.llms.function_calling", "FunctionCallingLLM")]
_TEXT = [("llama_index.core.base.embeddings.base", "BaseEmbedding")]
_IMAGE = [("llama_index.core.embeddings.multi_modal_base", "MultiModalEmbedding")]
_AGENT = [("llama_index.core.agent.workflow.base_agent", "BaseWorkflowAgent")]
_WORKFLOWS = [*_AGENT, ("llama_index.core.agent.workflow.multi_agent_workflow", "AgentWorkflow")]
_THEIR_MODULES = [(module, "") for module, _ in _WORKFLOWS]
_ASKING = [
    ("llama_index.core.agent.workflow.function_agent", "FunctionAgent"),
    ("llama_index.core.agent.workflow.react_agent", "ReActAgent"),
]
_PIPELINE = [("llama_index.core.ingestion.pipeline", "IngestionPipeline")]
_CHAT = [("llama_index.core.chat_engine.types", "StreamingAgentChatResponse")]
_RESULT = [("workflows.handler", "WorkflowHandler")]
_EXTRACTOR = [("llama_index.core.extractors.interface", "BaseExtractor")]

_in_subclasses = partial(around, in_subclasses=True)

PATCHES = Patches(
    *_in_subclasses(_LLM, _runs.spend, "chat", "complete", "stream_chat", "stream_complete"),
    *_in_subclasses(_LLM, _runs.aspend, "achat", "acomplete", "astream_chat", "astream_complete"),
    # Some classes send these without calling `chat`, and fire no event.
    *_in_subclasses(_STRUCTURED, _runs.spend, "structured_predict", "stream_structured_predict"),
    *_in_subclasses(_STRUCTURED, _runs.aspend, "astructured_predict", "astream_structured_predict"),
    # An embedding model's public methods fire the events, and look in its `embeddings_cache`.
    *_in_subclasses(_TEXT, _runs.embed, "get_query_embedding", "get_text_embedding"),
    *_in_subclasses(_TEXT, _runs.aembed, "aget_query_embedding", "aget_text_embedding"),
    *_in_subclasses(_TEXT, _runs.embed, "get_text_embedding_batch"),
    *_in_subclasses(_TEXT, _runs.aembed, "aget_text_embedding_batch"),
    *_in_subclasses(_IMAGE, _runs.embed, "get_image_embedding", "get_image_embedding_batch"),
    *_in_subclasses(_IMAGE, _runs.aembed, "aget_image_embedding", "aget_image_embedding_batch"),
    # They call these for each request.
    *_in_subclasses(_TEXT, _runs.spend, "_get_query_embedding", "_get_text_embedding"),
    *_in_subclasses(_TEXT, _runs.aspend, "_aget_query_embedding", "_aget_text_embedding"),
    *_in_subclasses(_TEXT, _runs.spend, "_get_text_embeddings"),
    *_in_subclasses(_TEXT, _runs.aspend_in_a_batch, "_aget_text_embeddings"),
    *_in_subclasses(_IMAGE, _runs.spend, "_get_image_embedding", "_get_image_embeddings"),
    *_in_subclasses(_IMAGE, _runs.aspend, "_aget_image_embedding", "_aget_image_embeddings"),
    *around(_WORKFLOWS, _agents.run, "run"),
    *around(_WORKFLOWS, _agents.start, "_init_context"),
    *around(_WORKFLOWS, _agents.step, "run_agent_step", "parse_agent_output", "call_tool"),
    *around(_WORKFLOWS, _agents.call_tool, "_call_tool"),
    *_in_subclasses(_AGENT, _agents.take_step, "take_step"),
    *around(_ASKING, _agents.ask, "_get_response", "_get_streaming_response"),
    *around(_THEIR_MODULES, _agents.format_answer, "generate_structured_response"),
    *_in_subclasses(_TOOLS, _question.forbid_tools, "_prepare_chat_with_tools"),
    *around(_PIPELINE, _workers.run, "run"),
    *around(_PIPELINE, _workers.arun, "arun"),
    *around(_CHAT, _swallowing.read_chat, "response_gen"),
    *around(_CHAT, _swallowing.aread_chat, "async_response_gen"),
    *around(_RESULT, _swallowing.await_workflow, "stop_event_result"),
    *around(_EXTRACTOR, _swallowing.extract, "_aextract_with_retry"),
    if_missing="calls through it may be miscounted, or a refusal may be lost.",
)


def install() -> None:
    PATCHES.install()
    get_dispatcher().add_span_handler(SpanListener())
