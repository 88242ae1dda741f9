"""Whether a request is a model's. Its path is no proof, as any service may use the same one."""

import re
from collections.abc import Mapping

from .apis import find_api

_HOSTS = re.compile(
    r"""(^|\.)(
    (openai|anthropic|groq|cohere|deepseek|voyageai|ollama|deepinfra)\.com
    | (mistral|perplexity|openrouter|x|together|fireworks|cerebras|cohere|jina)\.ai
    | together\.xyz | huggingface\.co | databricks\.(com|us) | azuredatabricks\.net
    | (openai|cognitiveservices|ai)\.azure\.(com|us|cn)
    | (generativelanguage|([a-z0-9-]+-)?aiplatform)\.googleapis\.com
    | bedrock[a-z-]*\.[a-z0-9.-]+\.(amazonaws\.com|api\.aws)
    )(:\d+)?$""",
    re.VERBOSE,
)
# The headers of Stainless and Fern, which generate these SDKs, are in other services' SDKs too.
_USER_AGENTS = re.compile(
    r"openai|anthropic|groq|perplexity|cerebras|cohere/|mistral|openrouter|ollama|together/"
    r"|google-genai|hf_hub|voyage|litellm|databricks-sdk",
    re.IGNORECASE,
)
_SIGNED_FOR_BEDROCK = re.compile(r"/bedrock[a-z-]*/aws4_request")


def has_evidence(host: str, path: str, headers: Mapping[str, object], body: object) -> bool:
    """Whether a provider's host, a provider's SDK or a model's name in the body bears the path out.

    Args:
        headers: By their names in lower case.
        body: The parsed JSON or form; None if it cannot be read.
    """
    api = find_api(path)
    if api is None:
        return False
    return bool(
        api.is_named_in(body)
        or "anthropic-version" in headers
        or _USER_AGENTS.search(str(headers.get("user-agent")))
        or _SIGNED_FOR_BEDROCK.search(str(headers.get("authorization")))
        or _HOSTS.search(host)
    )
