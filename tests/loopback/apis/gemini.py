"""Gemini's generateContent and streamGenerateContent."""

import re

from ..request import unanswered
from .frames import SSE, sse

NAME = "gemini"
PATH = r"/models/([^/]+):(generateContent|streamGenerateContent)"
STREAM_TYPE = SSE


def error(status, message):
    kind = {400: "INVALID_ARGUMENT", 429: "RESOURCE_EXHAUSTED"}.get(status, "INTERNAL")
    return {"error": {"code": status, "message": message, "status": kind}}


def read(request):
    request.model, method = re.search(PATH, request.path).groups()
    request.stream = method == "streamGenerateContent"
    config = request.get("generationConfig") or {}
    request.limit = config.get("maxOutputTokens")
    request.choices = config.get("candidateCount") or 1
    request.tools = [
        (function["name"], _parameters(function))
        for tool in request.get("tools") or ()
        for function in tool.get("functionDeclarations", ())
    ]
    calling = (request.get("toolConfig") or {}).get("functionCallingConfig", {})
    request.forbids_tools = calling.get("mode") == "NONE"
    request.unanswered_calls = unanswered(
        request.get("contents", ()),
        lambda content: _names(content, "functionCall"),
        lambda content: _names(content, "functionResponse"),
    )
    if calling.get("mode") == "ANY":
        request.forced_tool = (calling.get("allowedFunctionNames") or [True])[0]
    if config.get("responseMimeType") == "application/json":
        schema = config.get("responseJsonSchema") or config.get("responseSchema")
        request.output_schema = schema or {"type": "object"}


def whole(request, answer):
    parts = [{"text": answer.text}] if answer.words else []
    return _last(request, answer, parts + [_function_call(call) for call in answer.calls])


def stream(request, answer):
    parts = [{"text": word} for word in answer.words]
    parts += [_function_call(call) for call in answer.calls]
    sent = 0
    for part in parts:
        for index in range(request.choices):
            sent += 1
            payload = _response(answer, [_candidate(index, [part])], answer.billed_after(sent))
            yield sse(payload, is_chunk=True)
    yield sse(_last(request, answer, [{"text": ""}]))


def stream_error(request, answer):
    return sse(error(503, "Overloaded"))


def _names(content, kind):
    return [part[kind]["name"] for part in content.get("parts", ()) if kind in part]


def _parameters(function):
    # The API takes either spelling, and Google's SDK sends both.
    names = ("parameters", "parametersJsonSchema", "parameters_json_schema")
    return next((function[name] for name in names if name in function), None)


def _function_call(call):
    return {"functionCall": {"id": call.id, "name": call.name, "args": call.arguments}}


def _candidate(index, parts):
    return {"index": index, "content": {"role": "model", "parts": parts}}


def _last(request, answer, parts):
    ending = {"finishReason": answer.finish_reason(stop="STOP", length="MAX_TOKENS", tool="STOP")}
    queries = answer.reply.queries or [f"query {n}" for n in range(answer.billed.searches)]
    if queries:
        ending["groundingMetadata"] = {"webSearchQueries": queries}
    candidates = [_candidate(index, parts) | ending for index in range(request.choices)]
    return _response(answer, candidates, answer.billed)


def _response(answer, candidates, billed):
    head = {"candidates": candidates, "modelVersion": billed.model, "responseId": answer.id}
    return head | answer.reply.fields | answer.usage("usageMetadata", lambda _: _usage(billed))


def _usage(billed):
    shown = billed.output_tokens - billed.reasoning_tokens
    usage = {
        "promptTokenCount": billed.input_tokens,
        "promptTokensDetails": _modalities(billed.input_tokens, billed.audio_input_tokens),
        "cachedContentTokenCount": billed.cache_read_tokens,
        "candidatesTokenCount": shown,
        "candidatesTokensDetails": _modalities(shown, billed.audio_output_tokens),
        "thoughtsTokenCount": billed.reasoning_tokens,
        "totalTokenCount": billed.total_tokens,
        "serviceTier": billed.tier,
    }
    # Protocol buffers leave zeros out.
    return {name: value for name, value in usage.items() if value}


def _modalities(total, audio):
    counts = {"TEXT": total - audio, "AUDIO": audio}
    return [{"modality": name, "tokenCount": count} for name, count in counts.items() if count]
