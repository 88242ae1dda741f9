"""The pieces of a stream."""

import json
from typing import NamedTuple

SSE = "text/event-stream"


class Frame(NamedTuple):
    data: bytes
    is_chunk: bool = False  # It carries one word or one tool call.


def sse(payload, *, is_chunk=False):
    return Frame(f"data: {json.dumps(payload)}\n\n".encode(), is_chunk)


def named_sse(kind, *, is_chunk=False, **fields):
    return Frame(f"event: {kind}\n".encode() + sse({"type": kind, **fields}).data, is_chunk)
