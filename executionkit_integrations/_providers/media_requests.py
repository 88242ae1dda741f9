"""Requests that make images or speech, or that transcribe: their forms, and their size."""

import re
from typing import NamedTuple

from .._values.usage import CallUsage
from .apis import Kind
from .fields import fields_of, values_at
from .options import Options

# A file's part has a `filename` after its name, and so does not match.
_FORM_FIELD = re.compile(
    rb'form-data; name="(\w{1,64})"\r\n(?:[^\r\n]{1,200}\r\n){0,3}\r\n(.*?)\r\n--', re.DOTALL
)
_PROMPTS = ("prompt", "input", "instructions", "instances.prompt")

# No request limits these, so they are generous guesses, in tokens.
_UPLOADS = 20_000
_AN_IMAGE = 16_000
_A_TRANSCRIPT = 8_000
_SPEECH_FOR_A_BYTE = 2
_IMAGES_OF_IMAGEN = 4  # Unless the request says how many.


class MediaRequest(NamedTuple):
    """What pricing needs of such a request. It holds no text."""

    kind: Kind
    outputs: int  # How many images it asks for; otherwise 1.
    most_usage: CallUsage


def media_request(kind: Kind, body: object) -> MediaRequest | None:
    """None for the kinds that are not media. `body` is the JSON, the form's fields, or None."""
    if kind not in ("image", "speech", "transcription"):
        return None
    prompts = [text for text in values_at(body, *_PROMPTS) if isinstance(text, str)]
    size = len("".join(prompts).encode(errors="replace"))
    if kind == "speech":
        return MediaRequest(kind, 1, CallUsage(size, size * _SPEECH_FOR_A_BYTE))
    if kind == "transcription":
        return MediaRequest(kind, 1, CallUsage(size + _UPLOADS, _A_TRANSCRIPT))
    images = Options(body).choices()
    if "instances" in fields_of(body) and not values_at(body, "parameters.sample_count"):
        images = _IMAGES_OF_IMAGEN
    return MediaRequest(kind, images, CallUsage(size + _UPLOADS, images * _AN_IMAGE))


def form_fields(body: object) -> dict[str, str] | None:
    """The text fields of a multipart form, given as its bytes or as httpx's stream of it.

    No file is read, so the request can still be sent. None if the fields cannot be seen.
    """
    if isinstance(body, bytes):
        pairs = [(name.decode(), value) for name, value in _FORM_FIELD.findall(body)]
    else:
        parts = getattr(body, "fields", ())
        pairs = [(part.name, part.value) for part in parts if hasattr(part, "value")]
    fields = {
        name: value.decode(errors="replace") if isinstance(value, bytes) else value
        for name, value in pairs
    }
    return fields or None
