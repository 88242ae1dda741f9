"""A spending cap for LlamaIndex. It needs the `llama-index` extra."""

from .._values.errors import missing_extra

try:
    import llama_index.core  # noqa: F401
except ModuleNotFoundError as error:
    raise missing_extra("llama-index", "llama-index-core") from error

from ._handler import LlamaIndexCostHandler

__all__ = ["LlamaIndexCostHandler"]
