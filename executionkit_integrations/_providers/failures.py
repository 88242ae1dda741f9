"""Whether a call that failed was billed, as far as its error shows.

Errors are known by their classes' names, so that no client library is imported.
"""

import json
import re
from collections.abc import Iterator
from functools import reduce
from http import HTTPStatus
from traceback import walk_tb

from .._values.errors import BudgetError
from .fields import part, text_at

# The tables are read in this order, after any HTTP status.
_NEVER_SENT = {
    # httpx
    *("ConnectError", "ConnectTimeout", "PoolTimeout", "ProxyError"),
    *("InvalidURL", "LocalProtocolError", "UnsupportedProtocol"),
    # botocore
    *("ConnectTimeoutError", "EndpointConnectionError", "ProxyConnectionError"),
    *("NoCredentialsError", "ParamValidationError"),
    # aiohttp and urllib3
    *("ClientConnectorError", "ConnectionTimeoutError", "NewConnectionError"),
    # The standard library. urllib gives a URLError only while it connects and sends.
    *("ConnectionRefusedError", "SSLCertVerificationError", "gaierror", "URLError"),
}
# Other errors can also come after sending, so the function that raised one decides.
_FUNCTIONS_BEFORE_SENDING = {
    *("do_handshake", "_tunnel", "create_connection", "_create_connection"),
    *("get_adapter", "cert_verify", "_validate_timeout"),  # requests checks its arguments in these.
}
_CUT_OR_UNREADABLE = {
    # The SDKs, httpx, requests, urllib3 and botocore
    *("APIConnectionError", "TransportError", "DecodingError", "ChunkedEncodingError"),
    *("ProtocolError", "HTTPClientError"),
    "ClientError",  # aiohttp's; those of botocore and Gemini have a status.
    # The standard library
    *("ConnectionError", "IncompleteRead", "JSONDecodeError", "SSLError", "TimeoutError"),
}
# Over urllib, ExecutionKit's streams keep only the text of the error that broke them.
_NEVER_SENT_TEXT = re.compile(
    r"Transport failure: .*(refused|unreachable|No route|not known|name resolution|getaddrinfo"
    r"|Tunnel|handshake|\[SSL)"
)
_TIMEOUT_TEXT = re.compile(r"Transport failure: .*timed out")
# Azure bills the prompt that its content filter rejects. Some clients keep only the message.
BILLED_BY_ITS_BODY = HTTPStatus.BAD_REQUEST
_FILTER_CODE = "content_filter"
_FILTER_TEXT = re.compile(r"""['"]code['"]: ?['"]content_filter['"]|content management policy""")

_STATUS_PATHS = (
    *("status_code", "status", "response.status_code"),
    *("response.ResponseMetadata.HTTPStatusCode", "code"),
)
_MOST_CAUSES = 8


def was_billed(error: BaseException) -> bool | None:
    """None where the error does not show whether the request was sent."""
    if not isinstance(error, Exception):
        return True  # Cancelled or interrupted: the provider carries on.
    if isinstance(error, BudgetError):
        return False
    chain = list(_causes(error))
    for cause in chain:
        status = _http_status(cause)
        if status == BILLED_BY_ITS_BODY and _says(chain, _FILTER_TEXT):
            return True
        if status:
            return status_was_billed(status, part(cause, "body"))
    names = {name for cause in chain for name in _class_names(cause)}
    was_never_sent = names & _NEVER_SENT or _says(chain, _NEVER_SENT_TEXT)
    if was_never_sent or any(map(_came_before_sending, chain)):
        return False
    return True if names & _CUT_OR_UNREADABLE or _says(chain, _TIMEOUT_TEXT) else None


def status_was_billed(status: int, body: object = None) -> bool:
    """Whether a reply with this HTTP status was billed. `body` is its bytes, or their JSON."""
    if status < 300 or status == HTTPStatus.REQUEST_TIMEOUT:
        return True
    if status != BILLED_BY_ITS_BODY:
        return False
    if isinstance(body, bytes | str):
        try:
            body = json.loads(body)
        except (ValueError, RecursionError):
            return False
    return text_at(body, "error.code", "code") == _FILTER_CODE


def is_timeout(error: BaseException) -> bool:
    """Whether the client gave up waiting for a request that it had sent."""
    chain = list(_causes(error))
    is_named_so = any("Timeout" in name for cause in chain for name in _class_names(cause))
    return (is_named_so or _says(chain, _TIMEOUT_TEXT)) and was_billed(error) is not False


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    for _ in range(_MOST_CAUSES):
        if error is None:
            return
        yield error
        # urllib3 passes the error that it wraps as an argument.
        wrapped = next((each for each in error.args if isinstance(each, BaseException)), None)
        error = error.__cause__ or wrapped or _caught_on_the_way(error)


def _came_before_sending(error: BaseException) -> bool:
    functions = {frame.f_code.co_name for frame, _ in walk_tb(error.__traceback__)}
    return not functions.isdisjoint(_FUNCTIONS_BEFORE_SENDING)


def _says(chain: list[BaseException], pattern: re.Pattern[str]) -> bool:
    texts = (each for cause in chain for each in cause.args if isinstance(each, str))
    return any(map(pattern.search, texts))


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
    for path in _STATUS_PATHS:
        status = reduce(part, path.split("."), error)
        if isinstance(status, int) and 200 <= status < 600:
            return status
    return None
