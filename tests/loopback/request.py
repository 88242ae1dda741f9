"""A request, in the terms that all the APIs share."""


class Rejected(Exception):
    """The API refuses the request, and bills nothing."""

    def __init__(self, status, message):
        super().__init__(message)
        self.status = status


class Request(dict):
    """The JSON body as it arrived, with what it asks for as attributes."""

    api: str
    path: str
    size: int  # Bytes in the body.
    model: str
    stream = False
    limit = None  # The output limit, under whatever name the API gives it.
    choices = 1
    tools = ()  # Pairs of a name and the JSON schema of its arguments.
    forced_tool = None  # The name of the tool that must be called, or True for any.
    output_schema = None

    @property
    def text(self):
        """Every string in the body, for a reply function that looks for a word."""
        return "\n".join(_strings(self))


def _strings(value):
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _strings(item)
