"""One module for each API.

Each has a `NAME`, a `PATH` pattern, `read(request)` to fill in the request's attributes,
`whole(request, answer)` for a JSON body or for bytes and their type, `stream(request, answer)`
for frames of `STREAM_TYPE`, and `error(status, message)`. Most also have
`stream_error(request, answer)`, for the frame of an error inside a stream.
"""

import re

from . import (
    anthropic,
    bedrock,
    bedrock_invoke,
    cohere_v1,
    cohere_v2,
    gemini,
    jobs,
    ollama,
    openai_audio,
    openai_chat,
    openai_completions,
    openai_embeddings,
    openai_images,
    openai_responses,
)

_APIS = [
    anthropic,
    bedrock,
    bedrock_invoke,
    cohere_v1,
    cohere_v2,
    gemini,
    jobs,
    ollama,
    openai_audio,
    openai_chat,
    openai_completions,
    openai_embeddings,
    openai_images,
    openai_responses,
]


def find(path):
    return next((api for api in _APIS if re.search(api.PATH, path.partition("?")[0])), None)
