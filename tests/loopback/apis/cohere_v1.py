"""Cohere's first chat API. It counts a hidden prompt among its tokens, but does not bill it."""

import json

from .frames import Frame

NAME = "cohere-v1"
PATH = r"/v1/chat$"
STREAM_TYPE = "application/stream+json"
HIDDEN_PROMPT_TOKENS = 500


def error(status, message):
    return {"message": message}


def read(request):
    request.model = request["model"]
    request.stream = bool(request.get("stream"))
    request.limit = request.get("max_tokens")


def whole(request, answer):
    body = {"text": answer.text, "response_id": answer.id, "generation_id": answer.id}
    return body | {"finish_reason": finish_reason(answer), **answer.usage("meta", usage)}


def stream(request, answer):
    yield _event("stream-start", generation_id=answer.id)
    for word in answer.words:
        yield _event("text-generation", text=word)
    yield _event("stream-end", finish_reason=finish_reason(answer), response=whole(request, answer))


def finish_reason(answer):
    return answer.finish_reason(stop="COMPLETE", length="MAX_TOKENS", tool="TOOL_CALL")


def usage(billed):
    units = {"input_tokens": billed.input_tokens, "output_tokens": billed.output_tokens}
    used = units | {"input_tokens": billed.input_tokens + HIDDEN_PROMPT_TOKENS}
    return {"billed_units": units, "tokens": used}


def _event(kind, **fields):
    line = json.dumps({"is_finished": kind == "stream-end", "event_type": kind, **fields})
    return Frame(f"{line}\n".encode(), kind == "text-generation")
