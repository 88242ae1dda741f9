"""OpenAI's legacy completions, which take several prompts at once."""

from . import openai_shared as shared
from .frames import SSE

NAME = "openai-completions"
PATH = r"(?<!/chat)/completions$"
STREAM_TYPE = SSE
error = shared.error
stream_error = shared.stream_error


def read(request):
    request.model = shared.model_of(request)
    request.stream = bool(request.get("stream"))
    request.limit = request.get("max_tokens") or 16
    prompts = request["prompt"]
    request.choices = (request.get("n") or 1) * (1 if isinstance(prompts, str) else len(prompts))


def whole(request, answer):
    choices = _choices(request, answer.text, answer.finish_reason(**shared.FINISH_REASONS))
    return {**_head(answer), "choices": choices, **answer.usage("usage", shared.usage)}


def stream(request, answer):
    def choices():
        for word in answer.words:
            yield from ((choice, True) for choice in _choices(request, word))
        reason = answer.finish_reason(**shared.FINISH_REASONS)
        yield from ((choice, False) for choice in _choices(request, "", reason))

    return shared.stream_choices(request, answer, _head(answer), choices())


def _choices(request, text, reason=None):
    return [
        {"index": index, "text": text, "finish_reason": reason, "logprobs": None}
        for index in range(request.choices)
    ]


def _head(answer):
    return {
        "id": f"cmpl-{answer.id}",
        "object": "text_completion",
        "created": shared.CREATED,
        "model": answer.billed.model,
    }
