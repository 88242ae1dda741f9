"""Ollama's /api/chat and /api/generate."""

import json

from .frames import Frame

NAME = "ollama"
PATH = r"/api/(chat|generate)$"
STREAM_TYPE = "application/x-ndjson"


def error(status, message):
    return {"error": message}


def read(request):
    request.model = request["model"]
    request.stream = request.get("stream", True)
    limit = (request.get("options") or {}).get("num_predict")
    request.limit = limit if limit and limit > 0 else None
    functions = [tool["function"] for tool in request.get("tools") or ()]
    request.tools = [(function["name"], function.get("parameters")) for function in functions]
    if output := request.get("format"):
        request.output_schema = {"type": "object"} if output == "json" else output


def whole(request, answer):
    return _message(request, answer, answer.text, answer.calls) | _ending(answer)


def stream(request, answer):
    for word in answer.words:
        yield _line(_message(request, answer, word), is_chunk=True)
    for call in answer.calls:
        yield _line(_message(request, answer, "", [call]), is_chunk=True)
    yield _line(_message(request, answer, "") | _ending(answer))


def stream_error(request, answer):
    return _line(error(500, "Overloaded"))


def _line(payload, *, is_chunk=False):
    return Frame(json.dumps(payload).encode() + b"\n", is_chunk)


def _message(request, answer, text, calls=()):
    head = {"model": answer.billed.model, "created_at": "2025-06-15T15:06:40Z", "done": False}
    if request.path.endswith("/generate"):
        return head | {"response": text}
    message = {"role": "assistant", "content": text}
    if calls:
        functions = [{"name": call.name, "arguments": call.arguments} for call in calls]
        message["tool_calls"] = [{"function": function} for function in functions]
    return head | {"message": message}


def _ending(answer):
    cached = answer.billed.cache_read_tokens
    return {
        **({"prompt_eval_cached_count": cached} if cached else {}),
        "done": True,
        "done_reason": answer.finish_reason(stop="stop", length="length", tool="stop"),
        **answer.usage("prompt_eval_count", lambda billed: billed.input_tokens),
        **answer.usage("eval_count", lambda billed: billed.output_tokens),
    }
