"""Every patch of LangChain and LangGraph."""

from functools import partial

from .._meter.patching import Patch, Patches, Wrapper
from . import _agents, _question, _runs, _tools

_CHAT = ("langchain_core.language_models.chat_models", "BaseChatModel")
_TEXT = ("langchain_core.language_models.llms", "BaseLLM")
_TOOL = ("langchain_core.tools.base", "BaseTool")
_RETRIEVER = ("langchain_core.retrievers", "BaseRetriever")
_CLASSIC_CHAIN = ("langchain_classic.chains.base", "Chain")

_PUBLIC: dict[str, Wrapper] = {
    "invoke": _runs.with_config,
    "ainvoke": _runs.awith_config,
    "generate": _runs.generate,
    "agenerate": _runs.agenerate,
    "stream": _runs.stream,
    "astream": _runs.astream,
}
_IMPLEMENTED = {
    "_generate": _runs.spend,
    "_agenerate": _runs.aspend,
    "_stream": _runs.spend_on_a_stream,
    "_astream": _runs.aspend_on_a_stream,
}

OF_THE_HANDLER = Patches(
    *(Patch(*base, *each) for base in (_CHAT, _TEXT) for each in _PUBLIC.items()),
    *(
        Patch(*base, name, partial(wrapper, name), in_subclasses=True)
        for base in (_CHAT, _TEXT)
        for name, wrapper in _IMPLEMENTED.items()
    ),
    Patch(*_TEXT, "batch", _runs.with_config),
    Patch(*_TEXT, "abatch", _runs.awith_config),
    Patch(*_CHAT, "_chat_model_stream_v3", _runs.stream_v3, is_optional=True),
    Patch(*_CHAT, "_achat_model_stream_v3", _runs.astream_v3, is_optional=True),
    Patch(*_TOOL, "run", _tools.run),
    Patch(*_TOOL, "arun", _tools.arun),
    Patch(*_RETRIEVER, "invoke", _tools.invoke),
    Patch(*_RETRIEVER, "ainvoke", _tools.ainvoke),
    Patch(*_CLASSIC_CHAIN, "invoke", _tools.invoke),
    Patch(*_CLASSIC_CHAIN, "ainvoke", _tools.ainvoke),
    if_missing="its calls reserve nothing, and parallel ones can pass the cap together.",
)

OF_THE_MIDDLEWARE = Patches(
    Patch("langgraph.pregel", "Pregel", "stream", _agents.stream),
    Patch("langgraph.pregel", "Pregel", "astream", _agents.astream),
    Patch(*_CHAT, "bind_tools", _question.forbid_tools, in_subclasses=True),
    if_missing="an agent may raise at the cap, or give no answer, whatever on_limit says.",
)
