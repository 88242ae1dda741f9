"""OpenAI's count of embedded tokens, which its LangChain integration discards."""

from collections.abc import Callable
from typing import Any

from langchain_core.embeddings import Embeddings


def showing_replies(model: Any, show: Callable[[Any], None]) -> Embeddings:
    """A copy of an OpenAI model that shows each reply of its clients. Others stay as they are."""
    if any(kind.__name__ == "OpenAIEmbeddings" for kind in type(model).__mro__):
        clients = {
            "client": model.client and _Client(model.client, show),
            "async_client": model.async_client and _AsyncClient(model.async_client, show),
        }
        model = model.model_copy(update=clients)
    embeddings: Embeddings = model
    return embeddings


class _Client:
    def __init__(self, client: Any, show: Callable[[Any], None]) -> None:
        self._client = client
        self._show = show

    def create(self, **options: Any) -> Any:
        reply = self._client.create(**options)
        self._show(reply)
        return reply

    def __getattr__(self, name: str) -> Any:
        return getattr(self._client, name)


class _AsyncClient(_Client):
    async def create(self, **options: Any) -> Any:
        reply = await self._client.create(**options)
        self._show(reply)
        return reply
