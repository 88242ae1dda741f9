"""Every patch of an HTTP library, and of LiteLLM.

A watched response whose body is still to be read is patched too, for its own life alone:

- httpx: `iter_bytes`, `iter_raw` and `close`, or their async forms.
- botocore and requests: `raw`.
- aiohttp: `content`.
"""

from .._meter.patching import Patch, Patches
from . import litellm
from .libraries import aiohttp, botocore, httpx, requests


def _of_httpx(module: str) -> list[Patch]:
    return [
        Patch(module, "Client", "send", httpx.send),
        Patch(module, "Client", "_send_single_request", httpx.send_to_transport),
        Patch(module, "AsyncClient", "send", httpx.asend),
        Patch(module, "AsyncClient", "_send_single_request", httpx.asend_to_transport),
    ]


PATCHES = Patches(
    *_of_httpx("httpx"),
    *_of_httpx("httpx2"),
    Patch("botocore.httpsession", "URLLib3Session", "send", botocore.send),
    Patch("aiobotocore.httpsession", "AIOHTTPSession", "send", botocore.asend),
    Patch("aiohttp.client", "ClientSession", "request", aiohttp.request),
    Patch("aiohttp.client", "ClientSession", "post", aiohttp.post),
    Patch("requests.sessions", "Session", "send", requests.send),
    Patch("requests.sessions", "", "dispatch_hook", requests.dispatch_hook),
    Patch("urllib3.util.retry", "Retry", "increment", requests.increment),
    Patch("litellm", "", "completion", litellm.complete),
    Patch("litellm", "", "acompletion", litellm.acomplete),
    if_missing="the retries and direct SDK calls that use it may be miscounted.",
)
