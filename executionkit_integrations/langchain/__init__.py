"""A spending cap for LangChain. It needs the `langchain` extra, and `agents` for the middleware."""

from typing import TYPE_CHECKING, Any

from .._values.errors import missing_extra

try:
    import langchain_core  # noqa: F401
    import wrapt  # noqa: F401
except ModuleNotFoundError as error:
    raise missing_extra("langchain", "langchain-core and wrapt") from error

from ._embeddings import MeteredEmbeddings
from ._handler import LangChainCostHandler

if TYPE_CHECKING:
    from ._middleware import BudgetMiddleware

__all__ = ["BudgetMiddleware", "LangChainCostHandler", "MeteredEmbeddings"]


def __getattr__(name: str) -> Any:
    if name != "BudgetMiddleware":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from ._middleware import BudgetMiddleware

    return BudgetMiddleware
