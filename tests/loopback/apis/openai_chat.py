"""OpenAI's chat completions, on Azure too."""

from ..request import Rejected, unanswered
from . import openai_shared as shared
from .frames import SSE

NAME = "openai-chat"
PATH = r"/chat/completions$"
STREAM_TYPE = SSE
error = shared.error
stream_error = shared.stream_error


def read(request):
    request.model = shared.model_of(request)
    request.stream = bool(request.get("stream"))
    request.limit = request.get("max_completion_tokens") or request.get("max_tokens")
    request.choices = request.get("n") or 1
    functions = [tool["function"] for tool in request.get("tools") or () if "function" in tool]
    request.tools = [(function["name"], function.get("parameters")) for function in functions]
    request.forced_tool = shared.forced_tool(request.get("tool_choice"))
    request.output_schema = shared.output_schema(request.get("response_format"))
    request.forbids_tools = request.get("tool_choice") == "none"
    if request.forbids_tools and not request.get("tools"):
        raise Rejected(400, "'tool_choice' is only allowed when 'tools' are specified.")
    request.unanswered_calls = unanswered(
        request.get("messages", ()),
        lambda message: [call["id"] for call in message.get("tool_calls") or ()],
        lambda message: [message.get("tool_call_id")] if message["role"] == "tool" else [],
    )


def whole(request, answer):
    message = {"role": "assistant", "content": answer.text}
    if answer.calls:
        message["content"] = answer.text or None
        message["tool_calls"] = [_tool_call(call) for call in answer.calls]
    reason = answer.finish_reason(**shared.FINISH_REASONS)
    choices = [
        {"index": index, "message": message, "finish_reason": reason, "logprobs": None}
        for index in range(request.choices)
    ]
    head = _head(answer, "chat.completion")
    return {**head, "choices": choices, **answer.usage("usage", shared.usage)}


def stream(request, answer):
    def each_choice(delta, *, is_chunk=False, reason=None):
        for index in range(request.choices):
            yield {"index": index, "delta": delta, "finish_reason": reason}, is_chunk

    def choices():
        yield from each_choice({"role": "assistant", "content": ""})
        for word in answer.words:
            yield from each_choice({"content": word}, is_chunk=True)
        for index, call in enumerate(answer.calls):
            delta = {"tool_calls": [{"index": index, **_tool_call(call)}]}
            yield from each_choice(delta, is_chunk=True)
        yield from each_choice({}, reason=answer.finish_reason(**shared.FINISH_REASONS))

    return shared.stream_choices(request, answer, _head(answer, "chat.completion.chunk"), choices())


def _head(answer, kind):
    return {
        "id": f"chatcmpl-{answer.id}",
        "object": kind,
        "created": shared.CREATED,
        "model": answer.billed.model,
        "service_tier": answer.billed.tier or "default",
        "system_fingerprint": "fp_loopback",
        **answer.reply.fields,
    }


def _tool_call(call):
    function = {"name": call.name, "arguments": call.json}
    return {"id": call.id, "type": "function", "function": function}
