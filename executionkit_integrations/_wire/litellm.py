"""LiteLLM answers from its own cache with the first call's counts, and sends no request.

Its LangChain and LlamaIndex classes drop the mark that says so, which is why it is read here.
"""

from typing import Any

from .._meter.model_run import current_model_run
from .._providers.replies import is_litellm_cache_hit


def complete(function: Any, _: None, args: Any, kwargs: Any) -> Any:
    return _noted(function(*args, **kwargs))


async def acomplete(function: Any, _: None, args: Any, kwargs: Any) -> Any:
    return _noted(await function(*args, **kwargs))


def _noted(response: Any) -> Any:
    run = current_model_run()
    if run and is_litellm_cache_hit(response):
        run.is_cache_hit = True
    return response
