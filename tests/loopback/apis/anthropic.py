"""Anthropic's messages."""

from ..request import Rejected, unanswered
from .frames import SSE, named_sse

NAME = "anthropic"
PATH = r"/v1/messages$"
STREAM_TYPE = SSE
_ONLY_AT_THE_START = ("service_tier", "speed", "inference_geo", "cache_creation")


def error(status, message):
    kinds = {400: "invalid_request_error", 429: "rate_limit_error", 529: "overloaded_error"}
    return {"type": "error", "error": {"type": kinds.get(status, "api_error"), "message": message}}


def read(request):
    request.model = request["model"]
    request.stream = bool(request.get("stream"))
    read_messages(request)


def read_messages(request):
    request.limit = request["max_tokens"]
    tools = request.get("tools") or ()
    request.tools = [(t["name"], t["input_schema"]) for t in tools if "input_schema" in t]
    choice = request.get("tool_choice") or {}
    request.forced_tool = choice.get("name") or choice.get("type") == "any" or None
    output = (request.get("output_config") or {}).get("format") or request.get("output_format")
    request.output_schema = output and output["schema"]
    request.forbids_tools = choice.get("type") == "none"
    request.unanswered_calls = unanswered(
        request.get("messages", ()),
        lambda message: _ids(message, "tool_use", "id"),
        lambda message: _ids(message, "tool_result", "tool_use_id"),
    )
    check_thinking(request, request.get("thinking"))


def check_thinking(request, thinking):
    request.thinking_budget = (thinking or {}).get("budget_tokens", 0)
    if request.thinking_budget and request.forced_tool:
        raise Rejected(400, "Thinking may not be enabled when tool_choice forces tool use.")
    if (
        request.thinking_budget
        and request.limit is not None
        and request.limit <= request.thinking_budget
    ):
        raise Rejected(400, "`max_tokens` must be greater than `thinking.budget_tokens`.")


def stream_error(request, answer):
    return named_sse("error", error=error(529, "Overloaded")["error"])


def _ids(message, kind, name):
    blocks = message["content"] if isinstance(message["content"], list) else ()
    return [block[name] for block in blocks if block["type"] == kind]


def whole(request, answer):
    content = [{"type": "text", "text": answer.text}] if answer.words else []
    content += [_tool_use(call, call.arguments) for call in answer.calls]
    return {**_head(answer), "content": content, **_stop(answer), **answer.usage("usage", _usage)}


def stream(request, answer):
    start = {**_head(answer), "content": [], "stop_reason": None, "stop_sequence": None}
    opening, closing = answer.usage("usage", _opening_usage), answer.usage("usage", _running_usage)
    if stated := answer.reply.stated_usage:
        opening = {"usage": _without(stated, "iterations") | {"output_tokens": 1}}
        closing = {"usage": _without(stated, *_ONLY_AT_THE_START)}
    yield named_sse("message_start", message=start | opening)
    for index, (block, deltas) in enumerate(_blocks(answer)):
        yield named_sse("content_block_start", index=index, content_block=block)
        for delta in deltas:
            yield named_sse("content_block_delta", index=index, delta=delta, is_chunk=True)
        yield named_sse("content_block_stop", index=index)
    yield named_sse("message_delta", delta=_stop(answer), **closing)
    yield named_sse("message_stop")


def _without(usage, *names):
    return {name: value for name, value in usage.items() if name not in names}


def _blocks(answer):
    for number in range(answer.billed.searches):
        use = {"id": f"srvtoolu_{number}", "name": "web_search", "input": {}}
        yield {"type": "server_tool_use", **use}, []
        yield {"type": "web_search_tool_result", "tool_use_id": use["id"], "content": []}, []
    if answer.words:
        deltas = ({"type": "text_delta", "text": word} for word in answer.words)
        yield {"type": "text", "text": ""}, deltas
    for call in answer.calls:
        yield _tool_use(call, {}), [{"type": "input_json_delta", "partial_json": call.json}]


def _head(answer):
    model = answer.billed.model
    return {"id": f"msg_{answer.id}", "type": "message", "role": "assistant", "model": model}


def _tool_use(call, arguments):
    return {"type": "tool_use", "id": call.id, "name": call.name, "input": arguments}


def _stop(answer):
    reason = answer.finish_reason(stop="end_turn", length="max_tokens", tool="tool_use")
    return {"stop_reason": reason, "stop_sequence": None, **answer.reply.fields}


def _running_usage(billed):
    """`message_delta` has neither the tier nor the lifetimes of cache writes."""
    usage = {
        "input_tokens": billed.uncached_input_tokens,
        "cache_read_input_tokens": billed.cache_read_tokens,
        "cache_creation_input_tokens": billed.cache_write_tokens,
        "output_tokens": billed.output_tokens,
    }
    if billed.searches:
        usage["server_tool_use"] = {"web_search_requests": billed.searches, "web_fetch_requests": 0}
    return usage


def _usage(billed):
    return {
        **_running_usage(billed),
        "cache_creation": {
            "ephemeral_5m_input_tokens": billed.cache_write_5m_tokens,
            "ephemeral_1h_input_tokens": billed.cache_write_1h_tokens,
        },
        "service_tier": billed.tier or "standard",
    }


def _opening_usage(billed):
    usage = _usage(billed) | {"output_tokens": min(1, billed.output_tokens)}
    usage.pop("server_tool_use", None)
    return usage
