"""OpenAI's speech, transcriptions and translations. Speech has usage only as events."""

import base64

from . import openai_shared as shared
from .frames import SSE, sse

NAME = "openai-audio"
PATH = r"/audio/(speech|transcriptions|translations)$"
STREAM_TYPE = SSE
SOUND = b"ID3 A sound"
error = shared.error


def read(request):
    request.model = shared.model_of(request)
    request.stream = request.get("stream") == "true" or request.get("stream_format") == "sse"


def whole(request, answer):
    if _is_speech(request):
        return SOUND, "audio/mpeg"
    if request.get("response_format") in ("text", "srt", "vtt"):
        return answer.text.encode(), "text/plain"
    if request.model.startswith("whisper"):
        return {"text": answer.text, "usage": {"type": "duration", "seconds": 9}}
    return {"text": answer.text, **answer.usage("usage", _transcript_usage)}


def stream(request, answer):
    if _is_speech(request):
        kind, usage = "speech.audio", _usage
        deltas = [{"audio": base64.b64encode(SOUND).decode()}] * answer.chunks
    else:
        kind, usage = "transcript.text", _transcript_usage
        deltas = [{"delta": word} for word in answer.words]
    for delta in deltas:
        yield sse({"type": f"{kind}.delta", **delta}, is_chunk=True)
    yield sse({"type": f"{kind}.done", **answer.usage("usage", usage)})


def _is_speech(request):
    return "/audio/speech" in request.path


def _usage(billed):
    return {
        "input_tokens": billed.input_tokens,
        "output_tokens": billed.output_tokens,
        "total_tokens": billed.total_tokens,
    }


def _transcript_usage(billed):
    audio = billed.audio_input_tokens
    details = {"text_tokens": billed.input_tokens - audio, "audio_tokens": audio}
    return {"type": "tokens", **_usage(billed), "input_token_details": details}
