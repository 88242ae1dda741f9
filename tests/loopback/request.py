"""A request, in the terms that all the APIs share."""

import json
from email import message_from_bytes


class Rejected(Exception):
    """The API refuses the request, and bills nothing."""

    def __init__(self, status, message):
        super().__init__(message)
        self.status = status


class Request(dict):
    """The JSON body or the form as it arrived, with what it asks for as attributes."""

    api: str
    path: str
    headers: dict  # By their names in lower case.
    size: int  # Bytes in the body.
    model: str
    stream = False
    limit = None  # The output limit, under whatever name the API gives it.
    choices = 1
    tools = ()  # Pairs of a name and the JSON schema of its arguments.
    forced_tool = None  # The name of the tool that must be called, or True for any.
    forbids_tools = False  # Tools are declared, but may not be called.
    thinking_budget = 0
    unanswered_calls = ()  # The ids, or on Gemini the names, of tool calls with no result.
    output_schema = None

    @property
    def text(self):
        """Every string in the body, for a reply function that looks for a word."""
        return "\n".join(_strings(self))


def parsed(headers, body):
    """A JSON body, or a multipart form's fields with each file as its bytes."""
    content_type = headers.get("content-type", "")
    if not content_type.startswith("multipart/"):
        return json.loads(body or b"{}")
    form = message_from_bytes(f"Content-Type: {content_type}\r\n\r\n".encode() + body)
    fields = {}
    for part in form.get_payload():
        value = part.get_payload(decode=True)
        name = part.get_param("name", header="content-disposition")
        fields[name] = value if part.get_filename() else value.decode()
    return fields


def unanswered(messages, calls_in, results_in):
    """The calls whose results are not in the messages that come straight after them."""
    waiting = []
    for message in messages:
        results = results_in(message)
        if waiting and not results:
            break
        waiting = [call for call in waiting if call not in results] + calls_in(message)
    return waiting


def _strings(value):
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _strings(item)
