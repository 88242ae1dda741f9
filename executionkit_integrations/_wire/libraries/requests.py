"""requests. `Session.send` spans a request's redirects, its hooks and urllib3's retries."""

import sys
from contextvars import ContextVar
from functools import partial
from typing import Any
from urllib.parse import urlsplit

from ..._meter import counted
from ..._meter.patching import argument
from ..._meter.threads import setting
from ..._providers.apis import find_api
from ..._values.errors import BudgetError
from ..exchange import Exchange
from ..jobs import correct_job, is_about_a_job
from .urllib3 import PREPARED, WatchedBody, exchange_for_prepared

_SENDING: ContextVar[Exchange | None] = ContextVar("executionkit_requests_exchange", default=None)


def send(method: Any, session: Any, args: Any, kwargs: Any) -> Any:
    request = argument(args, kwargs, 0, "request")
    if not isinstance(request, sys.modules["requests.sessions"].PreparedRequest):
        return method(*args, **kwargs)
    exchange = exchange_for_prepared(request)
    if exchange is None:
        response = method(*args, **kwargs)
        if is_about_a_job(request.url):
            correct_job(PREPARED.body(response))
        return response
    with setting(_SENDING, exchange):
        response = exchange.send(partial(method, *args, **kwargs), PREPARED)
    if exchange.is_open:
        response.raw = WatchedBody(response.raw, exchange)
    return response


def dispatch_hook(function: Any, _: None, args: Any, kwargs: Any) -> Any:
    """What a hook sends has its own bill, unless it sends a rejected request again."""
    exchange = _SENDING.get()
    status = getattr(argument(args, kwargs, 2, "hook_data"), "status_code", 300)
    if exchange is None or status >= 300:
        return function(*args, **kwargs)
    # If the hook raises, `send` never returns the reply, so only here does its success show.
    exchange.is_known_paid = True
    with setting(_SENDING, None), counted.passing_on(None):
        return function(*args, **kwargs)


def increment(method: Any, retry: Any, args: Any, kwargs: Any) -> Any:
    """urllib3 calls `Retry.increment` after each failed attempt, and retries if it returns."""
    names = ("method", "url", "response", "error")
    verb, url, response, error = (argument(args, kwargs, *each) for each in enumerate(names))
    exchange = _SENDING.get()
    # A hook or an adapter may send requests of its own, such as for a token.
    is_ours = exchange and exchange.is_open and verb == "POST"
    if not (exchange and is_ours and find_api(urlsplit(url or "").path)):
        return method(*args, **kwargs)
    if error:
        exchange.attempt_failed(error)
    elif response is not None:
        exchange.attempt_rejected(response.status)
    next_retry = method(*args, **kwargs)
    try:
        exchange.start_attempt()
    except BudgetError:
        if response is not None:
            response.drain_conn()  # urllib3 would have, and its pool waits for the connection.
        raise
    return next_retry
