"""OpenAI's embeddings. Equal inputs get equal vectors."""

import base64
import hashlib
import struct

from . import openai_shared as shared

NAME = "openai-embeddings"
PATH = r"/embeddings$"
DIMENSIONS = 8
error = shared.error


def read(request):
    request.model = shared.model_of(request)


def whole(request, answer):
    inputs = request["input"]
    if isinstance(inputs, str) or isinstance(inputs[0], int):
        inputs = [inputs]
    data = [
        {"object": "embedding", "index": index, "embedding": _embedding(request, item)}
        for index, item in enumerate(inputs)
    ]
    body = {"object": "list", "model": answer.billed.model, "data": data}
    return body | answer.usage("usage", _usage)


def _embedding(request, item):
    digest = hashlib.shake_128(repr(item).encode()).digest(request.get("dimensions") or DIMENSIONS)
    vector = [(byte + 1) / 256 for byte in digest]
    if request.get("encoding_format") == "base64":
        return base64.b64encode(struct.pack(f"<{len(vector)}f", *vector)).decode()
    return vector


def _usage(billed):
    return {"prompt_tokens": billed.embedding_tokens, "total_tokens": billed.embedding_tokens}
