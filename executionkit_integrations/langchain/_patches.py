"""Every patch of LangChain and LangGraph."""

from .._meter.patching import Patches
from .._meter.wrapped import around
from . import _graphs, _question, _runs, _tools

_CHAT = [("langchain_core.language_models.chat_models", "BaseChatModel")]
_TEXT = [("langchain_core.language_models.llms", "BaseLLM")]
_MODELS = _CHAT + _TEXT
_TOOL = [("langchain_core.tools.base", "BaseTool")]
_WITHOUT_A_CONFIG = [
    ("langchain_core.retrievers", "BaseRetriever"),
    ("langchain_classic.chains.base", "Chain"),
]
_GRAPH = [("langgraph.pregel", "Pregel")]
_ASYNC_STORE = [("langgraph.store.base.batch", "AsyncBatchedBaseStore")]

OF_THE_HANDLER = Patches(
    *around(_MODELS, _runs.with_config, "invoke"),
    *around(_MODELS, _runs.awith_config, "ainvoke"),
    *around(_TEXT, _runs.with_config, "batch"),
    *around(_TEXT, _runs.awith_config, "abatch"),
    *around(_MODELS, _runs.generate, "generate"),
    *around(_MODELS, _runs.agenerate, "agenerate"),
    *around(_MODELS, _runs.stream, "stream"),
    *around(_MODELS, _runs.astream, "astream"),
    *around(_CHAT, _runs.stream_v3, "_chat_model_stream_v3", is_optional=True),
    *around(_CHAT, _runs.astream_v3, "_achat_model_stream_v3", is_optional=True),
    *around(_MODELS, _runs.spend, "_generate", "_stream", "_astream", in_subclasses=True),
    *around(_MODELS, _runs.aspend, "_agenerate", in_subclasses=True),
    *around(_TOOL, _tools.run, "run"),
    *around(_TOOL, _tools.arun, "arun"),
    *around(_WITHOUT_A_CONFIG, _tools.invoke, "invoke"),
    *around(_WITHOUT_A_CONFIG, _tools.ainvoke, "ainvoke"),
    *around(_ASYNC_STORE, _graphs.use_store, "aput", "asearch"),
    if_missing="its calls reserve nothing, and parallel ones can pass the cap together.",
)

OF_THE_MIDDLEWARE = Patches(
    *around(_GRAPH, _graphs.stream, "stream"),
    *around(_GRAPH, _graphs.astream, "astream"),
    *around(_CHAT, _question.forbid_tools, "bind_tools", in_subclasses=True),
    if_missing="an agent may raise at the cap, or give no answer, whatever on_limit says.",
)
