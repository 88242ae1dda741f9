"""botocore, and aiobotocore, whose requests are seen in aiohttp."""

from functools import partial
from typing import Any

from ..._meter.patching import argument
from ..._values.errors import BudgetError
from .urllib3 import PREPARED, WatchedBody, exchange_for_prepared


def send(method: Any, session: Any, args: Any, kwargs: Any) -> Any:
    request = argument(args, kwargs, 0, "request")
    exchange = exchange_for_prepared(request)
    if exchange is None:
        return method(*args, **kwargs)
    library = PREPARED._replace(body=lambda each: None if request.stream_output else each.content)
    response = exchange.send(partial(method, *args, **kwargs), library)
    if exchange.is_open:
        response.raw = WatchedBody(response.raw, exchange)
    return response


async def asend(method: Any, session: Any, args: Any, kwargs: Any) -> Any:
    """aiobotocore wraps an error that it does not know in one that it retries."""
    try:
        return await method(*args, **kwargs)
    except Exception as error:
        if isinstance(error.__context__, BudgetError) and _wraps_its_context(error):
            raise error.__context__ from None
        raise


def _wraps_its_context(error: Exception) -> bool:
    return getattr(error, "kwargs", {}).get("error") is error.__context__
