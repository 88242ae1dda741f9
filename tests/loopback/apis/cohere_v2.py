"""Cohere's second chat API."""

from . import cohere_v1
from .frames import SSE, named_sse

NAME = "cohere-v2"
PATH = r"/v2/chat$"
STREAM_TYPE = SSE
error = cohere_v1.error
read = cohere_v1.read


def whole(request, answer):
    message = {"role": "assistant", "content": [{"type": "text", "text": answer.text}]}
    return {"id": answer.id, "message": message, **_ending(answer)}


def stream(request, answer):
    yield named_sse("message-start", id=answer.id, delta={"message": {"role": "assistant"}})
    yield named_sse("content-start", index=0, delta=_content(type="text", text=""))
    for word in answer.words:
        yield named_sse("content-delta", index=0, delta=_content(text=word), is_chunk=True)
    yield named_sse("content-end", index=0)
    yield named_sse("message-end", delta=_ending(answer))


def _content(**fields):
    return {"message": {"content": fields}}


def _ending(answer):
    usage = answer.usage("usage", cohere_v1.usage)
    return {"finish_reason": cohere_v1.finish_reason(answer), **usage}
