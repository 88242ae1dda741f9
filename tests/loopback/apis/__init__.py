"""One module for each API.

Each has a `NAME`, a `PATH` pattern, `read(request)` to fill in the request's attributes,
`whole(request, answer)` for a JSON body, `stream(request, answer)` for frames of `STREAM_TYPE`,
and `error(status, message)`.
"""

import re

from . import (
    anthropic,
    bedrock,
    cohere_v1,
    cohere_v2,
    gemini,
    ollama,
    openai_chat,
    openai_completions,
    openai_embeddings,
    openai_responses,
)

_APIS = [
    anthropic,
    bedrock,
    cohere_v1,
    cohere_v2,
    gemini,
    ollama,
    openai_chat,
    openai_completions,
    openai_embeddings,
    openai_responses,
]


def find(path):
    return next((api for api in _APIS if re.search(api.PATH, path.partition("?")[0])), None)
