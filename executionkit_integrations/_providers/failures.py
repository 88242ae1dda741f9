"""Whether a call that failed was billed, as far as its error shows.

Errors are known by their classes' names, so that no client library is imported.
"""

import json
from collections.abc import Iterator
from http import HTTPStatus
from traceback import walk_tb

from .._values.errors import BudgetError
from .fields import part, text_at

_NEVER_SENT = {
    "ConnectError",
    "ConnectTimeout",
    "ConnectTimeoutError",
    "ConnectionRefusedError",
    "ClientConnectorError",
    "EndpointConnectionError",
    "LocalProtocolError",
    "NewConnectionError",
    "NoCredentialsError",
    "ParamValidationError",
    "PoolTimeout",
    "UnsupportedProtocol",
    "gaierror",
}
_CUT_OR_UNREADABLE = {
    "APIConnectionError",
    "ClientError",  # aiohttp's; those of botocore and Gemini have a status.
    "ConnectionError",
    "HTTPClientError",
    "JSONDecodeError",
    "ProtocolError",
    "TimeoutError",
    "TransportError",
}


def was_billed(error: BaseException) -> bool | None:
    """None where the error does not show whether the request was sent."""
    if not isinstance(error, Exception):
        return True  # Cancelled or interrupted: the provider carries on.
    if isinstance(error, BudgetError):
        return False
    chain = list(_causes(error))
    for cause in chain:
        if status := _http_status(cause):
            return status_was_billed(status, part(cause, "body"))
    names = {name for cause in chain for name in _class_names(cause)}
    if names & _NEVER_SENT:
        return False
    return True if names & _CUT_OR_UNREADABLE else None


def status_was_billed(status: int, body: object = None) -> bool:
    """Whether a reply with this HTTP status was billed. `body` is its bytes, or their JSON."""
    if status < 300 or status == HTTPStatus.REQUEST_TIMEOUT:
        return True
    if status != HTTPStatus.BAD_REQUEST:
        return False
    if isinstance(body, bytes | str):
        try:
            body = json.loads(body)
        except (ValueError, RecursionError):
            return False
    # Azure bills the prompt that its content filter rejects.
    return text_at(body, "error.code", "code") == "content_filter"


def is_timeout(error: BaseException) -> bool:
    """Whether the client gave up waiting for a request that it had sent."""
    names = (name for cause in _causes(error) for name in _class_names(cause))
    return any("Timeout" in name for name in names) and was_billed(error) is not False


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    for _ in range(8):
        if error is None:
            return
        yield error
        error = error.__cause__ or _caught_on_the_way(error)


def _caught_on_the_way(error: BaseException) -> BaseException | None:
    """The error's context, unless that is an earlier call's, which the caller was handling."""
    context = error.__context__
    if context is None or context.__traceback__ is None:
        return context
    caught_in = context.__traceback__.tb_frame
    return context if any(frame is caught_in for frame, _ in walk_tb(error.__traceback__)) else None


def _class_names(error: BaseException) -> list[str]:
    return [kind.__name__ for kind in type(error).__mro__]


def _http_status(error: BaseException) -> int | None:
    if "HttpProcessingError" in _class_names(error):
        return None  # aiohttp gives a reply that breaks off a code of 400, which no server sent.
    response = part(error, "response")
    for status in (
        part(error, "status_code"),
        part(response, "status_code"),
        part(part(response, "ResponseMetadata"), "HTTPStatusCode"),
        part(error, "code"),
    ):
        if isinstance(status, int) and 200 <= status < 600:
            return status
    return None
