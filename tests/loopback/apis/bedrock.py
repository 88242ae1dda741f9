"""Bedrock's Converse and ConverseStream."""

import json
import re
import struct
import zlib
from urllib.parse import unquote

from ..request import Rejected, unanswered
from .anthropic import check_thinking
from .frames import Frame

NAME = "bedrock"
PATH = r"/model/([^/]+)/(converse|converse-stream)$"
STREAM_TYPE = "application/vnd.amazon.eventstream"
_STRING_HEADER = 7


def error(status, message):
    kind = {400: "ValidationException", 429: "ThrottlingException"}
    return {"__type": kind.get(status, "InternalServerException"), "message": message}


def read(request):
    model, method = re.search(PATH, request.path).groups()
    request.model = unquote(model)
    request.stream = method == "converse-stream"
    request.limit = request.get("inferenceConfig", {}).get("maxTokens")
    config = request.get("toolConfig", {})
    specs = [tool["toolSpec"] for tool in config.get("tools", ()) if "toolSpec" in tool]
    request.tools = [(spec["name"], spec["inputSchema"]["json"]) for spec in specs]
    choice = config.get("toolChoice", {})
    request.forced_tool = choice.get("tool", {}).get("name") or "any" in choice or None
    if output := request.get("outputConfig", {}).get("textFormat"):
        request.output_schema = json.loads(output["structure"]["jsonSchema"]["schema"])
    messages = request.get("messages", ())
    if not config and any(_ids(each, "toolUse") + _ids(each, "toolResult") for each in messages):
        raise Rejected(
            400,
            "The toolConfig field must be defined beside toolUse and toolResult.",
        )
    request.unanswered_calls = unanswered(
        messages,
        lambda message: _ids(message, "toolUse"),
        lambda message: _ids(message, "toolResult"),
    )
    others = request.get("additionalModelRequestFields", {})
    check_thinking(request, others.get("thinking") or others.get("reasoning_config"))


def stream_error(request, answer):
    kind = {":exception-type": "serviceUnavailableException", ":message-type": "exception"}
    return Frame(encoded(kind, {"message": "Overloaded"}))


def _ids(message, kind):
    return [block[kind]["toolUseId"] for block in message["content"] if kind in block]


def whole(request, answer):
    content = [{"text": answer.text}] if answer.words else []
    content += [{"toolUse": _tool(call) | {"input": call.arguments}} for call in answer.calls]
    message = {"role": "assistant", "content": content}
    return {"output": {"message": message}, **_stop(answer), **_metadata(answer)}


def stream(request, answer):
    yield _event("messageStart", role="assistant")
    for word in answer.words:
        yield _event("contentBlockDelta", contentBlockIndex=0, delta={"text": word})
    if answer.words:
        yield _event("contentBlockStop", contentBlockIndex=0)
    for index, call in enumerate(answer.calls, start=1 if answer.words else 0):
        delta = {"toolUse": {"input": call.json}}
        yield _event("contentBlockStart", contentBlockIndex=index, start={"toolUse": _tool(call)})
        yield _event("contentBlockDelta", contentBlockIndex=index, delta=delta)
        yield _event("contentBlockStop", contentBlockIndex=index)
    yield _event("messageStop", **_stop(answer))
    if answer.reply.usage != "never":
        yield _event("metadata", **_metadata(answer))


def _tool(call):
    return {"toolUseId": call.id, "name": call.name}


def _stop(answer):
    reason = answer.finish_reason(stop="end_turn", length="max_tokens", tool="tool_use")
    return {"stopReason": "guardrail_intervened" if answer.reply.is_blocked else reason}


def _metadata(answer):
    tier = {"serviceTier": {"type": answer.billed.tier}} if answer.billed.tier else {}
    return {
        "metrics": {"latencyMs": 1},
        **tier,
        **answer.usage("usage", _usage),
        **answer.reply.fields,
    }


def _usage(billed):
    usage = {
        "inputTokens": billed.uncached_input_tokens,
        "outputTokens": billed.output_tokens,
        "totalTokens": billed.total_tokens,
        "cacheReadInputTokens": billed.cache_read_tokens,
        "cacheWriteInputTokens": billed.cache_write_tokens,
    }
    writes = {"1h": billed.cache_write_1h_tokens, "5m": billed.cache_write_5m_tokens}
    if billed.cache_write_tokens:
        usage["cacheDetails"] = [{"ttl": ttl, "inputTokens": n} for ttl, n in writes.items() if n]
    return usage


def _event(kind, **fields):
    values = {":event-type": kind, ":message-type": "event"}
    return Frame(encoded(values, fields), kind == "contentBlockDelta")


def encoded(values, fields):
    """One message in AWS's binary event stream encoding."""
    values = {**values, ":content-type": "application/json"}
    headers = b"".join(_header(name.encode(), value.encode()) for name, value in values.items())
    payload = json.dumps(fields).encode()
    prelude = _with_checksum(struct.pack(">II", 16 + len(headers) + len(payload), len(headers)))
    return _with_checksum(prelude + headers + payload)


def _header(name, value):
    return bytes([len(name)]) + name + struct.pack(">BH", _STRING_HEADER, len(value)) + value


def _with_checksum(data):
    return data + struct.pack(">I", zlib.crc32(data))
