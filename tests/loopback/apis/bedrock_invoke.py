"""Bedrock's InvokeModel, for Anthropic's models."""

import base64
import re
from urllib.parse import unquote

from . import anthropic, bedrock
from .frames import Frame

NAME = "bedrock-invoke"
PATH = r"/model/([^/]+)/(invoke|invoke-with-response-stream)$"
STREAM_TYPE = bedrock.STREAM_TYPE
error = bedrock.error
stream_error = bedrock.stream_error
whole = anthropic.whole


def read(request):
    model, method = re.search(PATH, request.path).groups()
    request.model = unquote(model)
    request.stream = method != "invoke"
    anthropic.read_messages(request)


def stream(request, answer):
    for frame in anthropic.stream(request, answer):
        event = base64.b64encode(frame.data.partition(b"data: ")[2].strip()).decode()
        kind = {":event-type": "chunk", ":message-type": "event"}
        yield Frame(bedrock.encoded(kind, {"bytes": event}), frame.is_chunk)
