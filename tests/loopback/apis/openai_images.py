"""OpenAI's images. DALL-E's replies have no usage, and are billed by the image."""

import base64

from . import openai_shared as shared
from .frames import SSE, named_sse

NAME = "openai-images"
PATH = r"/images/(generations|edits|variations)$"
STREAM_TYPE = SSE
PICTURE = base64.b64encode(b"A picture").decode()
error = shared.error


def read(request):
    request.model = request.get("model", "dall-e-2")
    request.stream = request.get("stream") in (True, "true")
    request.choices = int(request.get("n") or 1)


def whole(request, answer):
    data = [{"b64_json": PICTURE}] * request.choices
    usage = {} if request.model.startswith("dall-e") else answer.usage("usage", _usage)
    return {"created": shared.CREATED, "data": data, **usage, **answer.reply.fields}


def stream(request, answer):
    for index in range(answer.chunks):
        fields = {"b64_json": PICTURE, "partial_image_index": index}
        yield named_sse("image_generation.partial_image", is_chunk=True, **fields)
    yield named_sse("image_generation.completed", b64_json=PICTURE, **answer.usage("usage", _usage))


def _usage(billed):
    images = billed.image_input_tokens
    return {
        "input_tokens": billed.input_tokens,
        "input_tokens_details": {
            "text_tokens": billed.input_tokens - images,
            "image_tokens": images,
        },
        "output_tokens": billed.output_tokens,
        "total_tokens": billed.total_tokens,
    }
