"""OpenAI's Responses."""

from itertools import count

from ..request import Rejected
from . import openai_shared as shared
from .frames import SSE, named_sse

NAME = "openai-responses"
PATH = r"/responses(/compact)?$"
STREAM_TYPE = SSE
SMALLEST_LIMIT = 16
error = shared.error


def read(request):
    request.model = shared.model_of(request)
    if request.path.endswith("/compact") and "max_output_tokens" in request:
        raise Rejected(400, "Unknown parameter: 'max_output_tokens'.")
    request.stream = bool(request.get("stream"))
    request.limit = request.get("max_output_tokens")
    tools = [tool for tool in request.get("tools") or () if tool["type"] == "function"]
    request.tools = [(tool["name"], tool.get("parameters")) for tool in tools]
    request.forced_tool = shared.forced_tool(request.get("tool_choice"))
    request.output_schema = shared.output_schema((request.get("text") or {}).get("format"))
    request.forbids_tools = request.get("tool_choice") == "none"
    results = _call_ids(request, "function_call_output")
    request.unanswered_calls = [
        each for each in _call_ids(request, "function_call") if each not in results
    ]
    if request.limit is not None and request.limit < SMALLEST_LIMIT:
        raise Rejected(400, f"Invalid 'max_output_tokens': expected a value >= {SMALLEST_LIMIT}.")


def _call_ids(request, kind):
    items = request["input"] if isinstance(request.get("input"), list) else ()
    return [item["call_id"] for item in items if item.get("type") == kind]


def stream_error(request, answer):
    failure = {"code": "server_error", "message": "Overloaded"}
    failed = {"status": "failed", "error": failure, "output": [], "usage": None}
    return named_sse("response.failed", sequence_number=0, response=whole(request, answer) | failed)


def whole(request, answer):
    cut = answer.finish_reason(stop=None, length="max_output_tokens", tool=None)
    return {
        "id": f"resp_{answer.id}",
        "object": "response",
        "created_at": shared.CREATED,
        "model": answer.billed.model,
        "status": "incomplete" if cut else "completed",
        "incomplete_details": cut and {"reason": cut},
        "error": None,
        "output": list(_items(answer)),
        "parallel_tool_calls": True,
        "service_tier": answer.billed.tier or "default",
        "text": request.get("text") or {"format": {"type": "text"}},
        "tool_choice": "auto",
        "tools": [],
        **answer.usage("usage", _usage),
        **answer.reply.fields,
    }


def stream(request, answer):
    numbers = count()

    def event(kind, **fields):
        is_chunk = kind.endswith(".delta")
        return named_sse(
            f"response.{kind}", is_chunk=is_chunk, sequence_number=next(numbers), **fields
        )

    response = whole(request, answer)
    opening = {"status": "in_progress", "incomplete_details": None, "output": [], "usage": None}
    yield event("created", response=response | opening)
    for index, item in enumerate(response["output"]):
        for kind, fields in _item_events(item, answer):
            yield event(kind, output_index=index, **fields)
    yield event(response["status"], response=response)


def _item_events(item, answer):
    added = item | {"status": "in_progress"}
    if item["type"] == "message":
        place, part = {"item_id": item["id"], "content_index": 0}, item["content"][0]
        yield "output_item.added", {"item": added | {"content": []}}
        yield "content_part.added", {**place, "part": part | {"text": ""}}
        for word in answer.words:
            yield "output_text.delta", {**place, "delta": word, "logprobs": []}
        yield "output_text.done", {**place, "text": answer.text, "logprobs": []}
        yield "content_part.done", {**place, "part": part}
    elif item["type"] == "function_call":
        place, arguments = {"item_id": item["id"]}, item["arguments"]
        yield "output_item.added", {"item": added | {"arguments": ""}}
        yield "function_call_arguments.delta", {**place, "delta": arguments}
        yield "function_call_arguments.done", {**place, "arguments": arguments}
    else:
        yield "output_item.added", {"item": added}
    yield "output_item.done", {"item": item}


def _items(answer):
    def item(kind, item_id, **fields):
        return {"type": kind, "id": item_id, "status": "completed", **fields}

    for index in range(answer.billed.searches):
        action = {"type": "search", "query": "example"}
        yield item("web_search_call", f"ws_{answer.id}{index}", action=action)
    for index, kind in enumerate(answer.reply.page_actions):
        action = {"type": kind, "url": "https://example.com", "pattern": "example"}
        yield item("web_search_call", f"ws_page_{answer.id}{index}", action=action)
    if answer.words:
        part = {"type": "output_text", "text": answer.text, "annotations": [], "logprobs": []}
        yield item("message", f"msg_{answer.id}", role="assistant", content=[part])
    for call in answer.calls:
        fields = {"call_id": call.id, "name": call.name, "arguments": call.json}
        yield item("function_call", f"fc_{call.id}", **fields)


def _usage(billed):
    return {
        "input_tokens": billed.input_tokens,
        "input_tokens_details": {
            "cached_tokens": billed.cache_read_tokens,
            "cache_write_tokens": billed.cache_write_tokens,
        },
        "output_tokens": billed.output_tokens,
        "output_tokens_details": {"reasoning_tokens": billed.reasoning_tokens},
        "total_tokens": billed.total_tokens,
    }
