"""What OpenAI's APIs have in common."""

import re

from .frames import Frame, sse

CREATED = 1_750_000_000
FINISH_REASONS = {"stop": "stop", "length": "length", "tool": "tool_calls"}


def error(status, message):
    kind = "server_error" if status >= 500 else "invalid_request_error"
    return {"error": {"message": message, "type": kind, "param": None, "code": None}}


def stream_error(request, answer):
    return sse(error(503, "Overloaded"))


def model_of(request):
    """Azure goes by the deployment in the path, whatever the body says."""
    deployment = re.search(r"/deployments/([^/]+)/", request.path)
    return deployment[1] if deployment else request["model"]


def forced_tool(choice):
    if isinstance(choice, dict):
        return choice.get("function", choice).get("name")
    return choice == "required" or None


def output_schema(output_format):
    if not output_format or output_format["type"] == "text":
        return None
    return output_format.get("json_schema", output_format).get("schema", {"type": "object"})


def usage(billed):
    written = {"cache_write_tokens": billed.cache_write_tokens} if billed.cache_write_tokens else {}
    return {
        "prompt_tokens": billed.input_tokens,
        "completion_tokens": billed.output_tokens,
        "total_tokens": billed.total_tokens,
        "prompt_tokens_details": {
            "cached_tokens": billed.cache_read_tokens,
            "audio_tokens": billed.audio_input_tokens,
            **written,
        },
        "completion_tokens_details": {
            "reasoning_tokens": billed.reasoning_tokens,
            "audio_tokens": billed.audio_output_tokens,
        },
    }


def stream_choices(request, answer, head, choices):
    """Frames for pairs of a choice and whether it is a chunk, then the usage if it is due."""
    sent = 0
    for choice, is_chunk in choices:
        sent += is_chunk
        payload = {**head, "choices": [choice]}
        if answer.reply.usage == "every_chunk":
            payload["usage"] = usage(answer.billed_after(sent))
        elif choice.get("finish_reason") and answer.reply.usage == "last_chunk":
            payload |= answer.usage("usage", usage)
        elif choice.get("finish_reason") and answer.reply.usage == "x_groq":
            payload["x_groq"] = {"id": answer.id, **answer.usage("usage", usage)}
        yield sse(payload, is_chunk=is_chunk)
    asked = (request.get("stream_options") or {}).get("include_usage")
    if asked and answer.reply.usage in ("once", "every_chunk"):
        yield sse({**head, "choices": [], **answer.usage("usage", usage)})
    yield Frame(b"data: [DONE]\n\n")
