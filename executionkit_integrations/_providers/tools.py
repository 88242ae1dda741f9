"""What the tools that a provider runs add to a reply's bill, outside its usage."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from .._values.usage import Reply
from .counts import read_counts, unknown_fields
from .fields import Paths, amount, flatten, given_fields, text_at, values_at
from .models import billed_searches


def _in_grounding(*paths: str) -> Paths:
    """Gemini gives its grounding in each candidate, and a framework may pass on that part alone."""
    places = ("candidates.grounding_metadata", "grounding_metadata")
    return Paths(*(f"{place}.{path}" for place in places for path in paths))


_QUERIES = _in_grounding("web_search_queries", "image_search_queries")
_FREE_SEARCH_ACTIONS = ("open_page", "find_in_page", "find")
# Items of a Responses reply whose fee is in no count.
_ITEMS_WITH_A_FEE = ("file_search_call", "code_interpreter_call", "image_generation_call")
# Fields that show a fee which no rate covers, by the name that the warning gives them.
_FIELDS_WITH_A_FEE = {
    "trace.guardrail": Paths("trace.guardrail"),  # Bedrock's guardrails.
    "usage_breakdown.models": Paths("usage_breakdown.models"),  # Groq's compound models.
    "grounding_chunks.maps": _in_grounding("grounding_chunks.maps"),  # Google Maps.
    "retrieval_queries": _in_grounding("retrieval_queries"),  # Vertex AI Search.
    "executed_tools": Paths("choices.message.executed_tools", "choices.delta.executed_tools"),
}
# Gemini's other tools, whose results are billed as input: URLs, code and file search.
_BILLED_CONTEXT = Paths(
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
        self._passes: list[Reply] = []
        self._query_hashes: set[int] = set()  # A query is the user's text, so it is not kept.
        self._searches = 0
        self._has_billed_context = False
        self._unpriced_fields: set[str] = set()
        self._unpriced_items: tuple[str, ...] = ()

    def added_to(self, reply: Reply) -> Reply:
        """With the tools' own passes, and the names of all that has a fee but no rate."""
        for each in self._passes:
            reply = reply.with_pass(each)
        unpriced = (*sorted(self._unpriced_fields), *self._unpriced_items)
        reply.unknown_fields += unpriced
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
        for query in _QUERIES.values(fields):
            if str(query).strip() and len(self._query_hashes) < _MOST_QUERIES:
                self._query_hashes.add(hash(query))
        for name, path in _FIELDS_WITH_A_FEE.items():
            if path.values(fields):
                self._unpriced_fields.add(name)
        self._has_billed_context |= bool(_BILLED_CONTEXT.values(fields))
        if "svg_usage" in fields:  # A text model writes the SVG for OpenAI's image model.
            svg = fields["svg_usage"]
            self._passes = [replace(read_counts(svg), model=text_at(svg, "model"))]
        elif isinstance(fields.get("output"), list) or "tool_usage" in fields:
            self._note_response(fields)

    def _note_response(self, response: Mapping[str, Any]) -> None:
        """Each event that holds an OpenAI Response repeats all of it, so the last one counts."""
        items = [given_fields(item) for item in values_at(response.get("output"), "")]
        tool_usage = given_fields(response.get("tool_usage"))
        counted = amount(given_fields(tool_usage.pop("web_search", None)).get("num_requests"))
        self._searches = int(counted or sum(map(_is_billed_search, items)))
        image = read_counts(tool_usage.pop("image_gen", None))
        self._passes = [replace(image, model=_image_model(response))] if image.usage else []
        used = {item.get("type") for item in items}
        if self._passes:
            used.discard("image_generation_call")
        unpriced = tuple(name for name in _ITEMS_WITH_A_FEE if name in used)
        if any(map(_is_hosted_shell, items)):
            unpriced += ("shell_call",)
        self._unpriced_items = unpriced + unknown_fields(flatten(tool_usage, "tool_usage."))


def _is_billed_search(item: Mapping[str, Any]) -> bool:
    is_search = item.get("type") == "web_search_call"
    return is_search and text_at(item, "action.type") not in _FREE_SEARCH_ACTIONS


def _is_hosted_shell(item: Mapping[str, Any]) -> bool:
    """OpenAI bills the container that it runs a shell in. A shell that the user runs is free."""
    is_shell = item.get("type") == "shell_call"
    return is_shell and text_at(item, "environment.type") == "container_reference"


def _image_model(response: Mapping[str, Any]) -> str:
    tools = values_at(response.get("tools"), "")
    return text_at([tool for tool in tools if text_at(tool, "type") == "image_generation"], "model")
