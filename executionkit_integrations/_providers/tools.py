"""What the tools that a provider runs add to a reply's bill, outside its usage."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from .._values.usage import Reply
from .counts import read_counts, unknown_fields
from .fields import amount, flatten, given_fields, part, text_at, values_at
from .models import billed_searches

_FREE_SEARCH_ACTIONS = ("open_page", "find_in_page", "find")
# Items of a Responses reply whose fee is in no count.
_ITEMS_WITH_A_FEE = ("file_search_call", "code_interpreter_call", "image_generation_call")
# Gemini's other tools, whose results are billed as input: URLs, code and file search.
_BILLED_CONTEXT = (
    "candidates.url_context_metadata.url_metadata",
    "candidates.content.parts.code_execution_result",
    "candidates.grounding_metadata.grounding_chunks.retrieved_context",
)
_CONTEXT = "tool_use_prompt_token_count"
_MIXED_CONTEXT = "its usage does not tell free search results from other tools' billed ones."
_MOST_QUERIES = 1000


class ToolUse:
    """The tools of one reply, gathered from its events."""

    def __init__(self) -> None:
        self._pass: Reply | None = None  # The work of a tool's own model.
        self._query_hashes: set[int] = set()  # A query is the user's text, so it is not kept.
        self._searches = 0
        self._has_billed_context = False
        self._fees: set[str] = set()  # The fields that show a fee which no rate covers.
        self._unknown_counts: tuple[str, ...] = ()

    def added_to(self, reply: Reply) -> Reply:
        """With the tool's own pass, and the names of all that has a fee but no rate."""
        if self._pass:
            reply = reply.with_pass(self._pass)
        reply.unknown_fields += (*sorted(self._fees), *self._unknown_counts)
        if self._query_hashes and self._has_billed_context:
            reply.doubt = reply.doubt or _MIXED_CONTEXT
        return reply

    def billed_part(self, usage: dict[str, Any]) -> dict[str, Any]:
        """Gemini counts what Google Search gave the model as input, but does not bill it."""
        if _CONTEXT not in usage or self._has_billed_context or not self._query_hashes:
            return usage
        billed = {name: value for name, value in usage.items() if "tool_use_prompt" not in name}
        if "total_token_count" in billed:
            billed["total_token_count"] -= usage[_CONTEXT]
        return billed

    def searches(self, model: str) -> int:
        return self._searches or billed_searches(len(self._query_hashes), model)

    def note(self, fields: Mapping[str, Any]) -> None:
        # Gemini's grounding is in each candidate, and a framework may pass on that part alone.
        for grounding in values_at(fields, "candidates.grounding_metadata", "grounding_metadata"):
            self._note_grounding(grounding)
        self._has_billed_context |= bool(values_at(fields, *_BILLED_CONTEXT))
        # Bedrock's guardrails, and Groq's compound models and tools.
        self._note_fees(fields, "trace.guardrail", "usage_breakdown.models")
        self._note_fees(values_at(fields, "choices.message", "choices.delta"), "executed_tools")
        if "svg_usage" in fields:  # A text model writes the SVG for OpenAI's image model.
            svg = fields["svg_usage"]
            self._pass = replace(read_counts(svg), model=text_at(svg, "model"))
        elif isinstance(fields.get("output"), list) or "tool_usage" in fields:
            self._note_response(fields)

    def _note_fees(self, source: Any, *paths: str) -> None:
        self._fees.update([path for path in paths if values_at(source, path)])

    def _note_grounding(self, grounding: Any) -> None:
        for query in values_at(grounding, "web_search_queries", "image_search_queries"):
            if str(query).strip() and len(self._query_hashes) < _MOST_QUERIES:
                self._query_hashes.add(hash(query))
        # Google Maps, and Vertex AI Search.
        self._note_fees(grounding, "grounding_chunks.maps", "retrieval_queries")

    def _note_response(self, response: Mapping[str, Any]) -> None:
        """Each event that holds an OpenAI Response repeats all of it, so the last one counts."""
        tool_usage = given_fields(response.get("tool_usage"))
        image = read_counts(tool_usage.pop("image_gen", None))
        self._pass = replace(image, model=_image_model(response)) if image.usage else None
        searches = 0
        for item in values_at(response, "output"):
            kind = part(item, "type")
            if kind == "web_search_call":
                searches += text_at(item, "action.type") not in _FREE_SEARCH_ACTIONS
            elif kind in _ITEMS_WITH_A_FEE or _is_hosted_shell(item):
                self._fees.add(kind)
        if image.usage:
            self._fees.discard("image_generation_call")
        counted = amount(part(tool_usage.pop("web_search", None), "num_requests"))
        self._searches = int(counted or searches)
        self._unknown_counts = unknown_fields(flatten(tool_usage, "tool_usage."))


def _is_hosted_shell(item: Any) -> bool:
    """OpenAI bills the container that it runs a shell in. A shell that the user runs is free."""
    is_shell = part(item, "type") == "shell_call"
    return is_shell and text_at(item, "environment.type") == "container_reference"


def _image_model(response: Mapping[str, Any]) -> str:
    tools = values_at(response, "tools")
    return text_at([tool for tool in tools if part(tool, "type") == "image_generation"], "model")
