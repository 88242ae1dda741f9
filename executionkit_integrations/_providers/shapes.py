"""How each provider reports usage. A new shape is one row of SHAPES.

A path is snake-case names joined by dots, whatever case the provider writes them in. An item of a
list goes by its modality or lifetime. `a|b` is the first that is not zero, and `a+b` is their sum.
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property


@dataclass(frozen=True)
class Shape:
    """Where one kind of usage object keeps its counts.

    Attributes:
        markers: Names of fields. An object takes the first shape of which it has a marker.
        counts: For each field of `CallUsage`, its path.
        total: Input plus output, against which the counts are checked.
        total_may_hide_thinking: Whether a larger total means output that has no count of its own.
        is_summary: Whether a framework made it, and may have left parts of the bill out.
        harmless: Paths that repeat a count, or that do not change the bill.
    """

    name: str
    markers: tuple[str, ...]
    counts: Mapping[str, str]
    total: str = "total_tokens"
    total_may_hide_thinking: bool = True
    is_summary: bool = False
    harmless: tuple[str, ...] = ()

    @cached_property
    def sums(self) -> list[tuple[str, list[str]]]:
        """Each way to work out a count, in order: the count's name, and the paths to add up."""
        formulas = self.counts.items()
        return [(name, way.split("+")) for name, ways in formulas for way in ways.split("|")]

    @cached_property
    def known_paths(self) -> set[str]:
        return {self.total, *self.harmless, *(path for _, paths in self.sums for path in paths)}


_SEARCHES = (
    "server_tool_use.web_search_requests|server_tool_use_details.web_search_requests"
    "|prompt_tokens_details.web_search_requests|num_search_queries"
    "|server_side_tool_usage_details.web_search_calls"
    "|tool_calls_details.search_web.invocation|tool_calls_details.web_search.invocation"
)

_OPENAI_CHAT = {
    "input_tokens": "prompt_tokens",
    "output_tokens": "completion_tokens",
    "cache_read_tokens": "prompt_tokens_details.cached_tokens|prompt_token_details.cached_tokens"
    "|prompt_cache_hit_tokens|num_cached_tokens|cached_tokens|cache_read_input_tokens"
    "|cache_read_tokens|cached_prompt_tokens",
    "cache_write_tokens": "prompt_tokens_details.cache_write_tokens"
    "|prompt_tokens_details.cache_creation_tokens|prompt_tokens_details.cache_creation_input_tokens"
    "|cache_creation_input_tokens|cache_write_input_tokens|cache_write_tokens",
    "cache_write_1h_tokens": "cache_creation.ephemeral_1h_input_tokens"
    "|prompt_tokens_details.cache_creation_token_details.ephemeral_1h_input_tokens"
    "|prompt_tokens_details.cache_creation.ephemeral_1h_input_tokens",
    "cache_write_12h_tokens": "prompt_tokens_details.cache_write_tokens_details.ttl_12h_tokens",
    "reasoning_tokens": "completion_tokens_details.reasoning_tokens|reasoning_tokens",
    "audio_input_tokens": "prompt_tokens_details.audio_tokens",
    "audio_output_tokens": "completion_tokens_details.audio_tokens",
    "image_input_tokens": "prompt_tokens_details.image_tokens",
    "image_output_tokens": "completion_tokens_details.image_tokens",
    "cache_read_audio_tokens": "prompt_tokens_details.cached_tokens_details.audio_tokens",
    "searches": _SEARCHES,
}

SHAPES = (
    Shape(
        "Perplexity, whose totals leave out citations and reasoning",
        markers=("citation_tokens", "num_search_queries", "search_context_size"),
        counts={
            **_OPENAI_CHAT,
            "input_tokens": "prompt_tokens+citation_tokens",
            "output_tokens": "completion_tokens+reasoning_tokens",
        },
        total="",
        harmless=("total_tokens",),
    ),
    Shape(
        "OpenAI chat, completions and embeddings, and their look-alikes",
        markers=("prompt_tokens", "completion_tokens"),
        counts=_OPENAI_CHAT,
        harmless=("prompt_cache_miss_tokens", "input_tokens", "output_tokens"),
    ),
    Shape(
        "LangChain's usage_metadata, whose keys gain a prefix on some tiers; and transcriptions",
        markers=("input_token_details", "output_token_details"),
        is_summary=True,
        counts={
            "input_tokens": "input_tokens",
            "output_tokens": "output_tokens",
            "cache_read_tokens": "input_token_details.cache_read"
            "|input_token_details.priority_cache_read|input_token_details.flex_cache_read",
            "cache_write_tokens": "input_token_details.cache_creation"
            "|input_token_details.priority_cache_creation|input_token_details.flex_cache_creation"
            "|input_token_details.ephemeral_5m_input_tokens"
            "+input_token_details.ephemeral_1h_input_tokens",
            "cache_write_1h_tokens": "input_token_details.ephemeral_1h_input_tokens",
            "reasoning_tokens": "output_token_details.reasoning"
            "|output_token_details.priority_reasoning|output_token_details.flex_reasoning",
            "audio_input_tokens": "input_token_details.audio|input_token_details.audio_tokens",
            "audio_output_tokens": "output_token_details.audio",
        },
        harmless=(
            "input_token_details.priority",
            "input_token_details.flex",
            "output_token_details.priority",
            "output_token_details.flex",
        ),
    ),
    Shape(
        "OpenAI Responses, and its image tool",
        markers=("input_tokens_details",),
        counts={
            "input_tokens": "input_tokens",
            "output_tokens": "output_tokens",
            "cache_read_tokens": "input_tokens_details.cached_tokens"
            "|input_tokens_details.cache_read_input_tokens|cached_tokens",
            "cache_write_tokens": "input_tokens_details.cache_write_tokens"
            "|input_tokens_details.cache_creation_input_tokens",
            "cache_write_12h_tokens": "input_tokens_details.cache_write_tokens_details"
            ".ttl_12h_tokens",
            "reasoning_tokens": "output_tokens_details.reasoning_tokens",
            "audio_input_tokens": "input_tokens_details.audio_tokens",
            "audio_output_tokens": "output_tokens_details.audio_tokens",
            "image_input_tokens": "input_tokens_details.image_tokens",
            "image_output_tokens": "output_tokens_details.image_tokens",
            "searches": _SEARCHES,
        },
        total_may_hide_thinking=False,
        # Cached images are not listed, as they have a price of their own that no rate states.
        harmless=("cached_tokens_details.cached_text_tokens",),
    ),
    Shape(
        "Cohere, which bills fewer tokens than it uses",
        markers=("billed_units",),
        counts={
            "input_tokens": "billed_units.input_tokens+billed_units.image_tokens",
            "output_tokens": "billed_units.output_tokens",
            "image_input_tokens": "billed_units.image_tokens",
            "searches": "billed_units.search_units",
        },
        total="",
        harmless=("cached_tokens",),
    ),
    Shape(
        "Anthropic and Bedrock Converse, whose input leaves out the cache; or two plain counts",
        markers=("input_tokens", "output_tokens"),
        counts={
            "input_tokens": "input_tokens+cache_read_input_tokens"
            "+cache_creation_input_tokens+cache_write_input_tokens",
            "output_tokens": "output_tokens",
            # The second name is DashScope's, whose input does include the cache.
            "cache_read_tokens": "cache_read_input_tokens|prompt_tokens_details.cached_tokens",
            "cache_write_tokens": "cache_creation_input_tokens+cache_write_input_tokens",
            "cache_write_1h_tokens": "cache_creation.ephemeral_1h_input_tokens"
            "|cache_details.1h.input_tokens",
            "reasoning_tokens": "output_tokens_details.thinking_tokens"
            "|output_tokens_details.reasoning_tokens|reasoning_tokens",
            "image_output_tokens": "output_tokens_details.image_tokens",
            "searches": _SEARCHES,
        },
        harmless=(
            "cache_details.5m.input_tokens",
            "cache_read_input_token_count",
            "cache_write_input_token_count",
        ),
    ),
    Shape(
        "Gemini, whose output leaves out the thoughts",
        markers=("prompt_token_count",),
        counts={
            "input_tokens": "prompt_token_count+tool_use_prompt_token_count",
            "output_tokens": "candidates_token_count+thoughts_token_count",
            "cache_read_tokens": "cached_content_token_count",
            "reasoning_tokens": "thoughts_token_count",
            "audio_input_tokens": "prompt_tokens_details.audio.token_count"
            "+tool_use_prompt_tokens_details.audio.token_count"
            "|prompt_token_details.audio.token_count",
            "audio_output_tokens": "candidates_tokens_details.audio.token_count",
            "image_input_tokens": "prompt_tokens_details.image.token_count"
            "+tool_use_prompt_tokens_details.image.token_count"
            "|prompt_token_details.image.token_count",
            "image_output_tokens": "candidates_tokens_details.image.token_count",
            "cache_read_audio_tokens": "cache_tokens_details.audio.token_count",
        },
        total="total_token_count",
        total_may_hide_thinking=False,
        harmless=("cache_tokens_details.image.token_count",),
    ),
    Shape(
        "Bedrock InvokeModel's metrics, whose input leaves out the cache",
        markers=("input_token_count",),
        counts={
            "input_tokens": "input_token_count+cache_read_input_token_count"
            "+cache_write_input_token_count",
            "output_tokens": "output_token_count",
            "cache_read_tokens": "cache_read_input_token_count",
            "cache_write_tokens": "cache_write_input_token_count",
        },
    ),
    Shape(
        "Ollama",
        markers=("eval_count", "prompt_eval_count"),
        counts={
            "input_tokens": "prompt_eval_count",
            "output_tokens": "eval_count",
            "cache_read_tokens": "prompt_eval_cached_count",
        },
    ),
    Shape(
        "One count: embeddings and rerankers at Voyage, Jina, Bedrock and Vertex",
        markers=("total_tokens", "input_text_token_count"),
        counts={"input_tokens": "total_tokens|input_text_token_count"},
    ),
)

# Paths that change no bill, in any shape.
HARMLESS = re.compile(
    r"""
    # A total beside no other count, as in the reply to a blocked prompt.
    total_token_count
    # Timings and speeds. A duration of audio or of a tool's run can be billed, and is not here.
    | (?!.*(audio|video|bill|execution)).*_(ms|us|ns|millis|milliseconds)
    | (?!.*(audio|video|bill|execution|[cg]pu|compute|session|tool)).*_(time|duration)(_s[a-z]*)?
    | time_to_\w+ | throughput\w* | acceptance_rate
    | (.*[._])?(latency|per_sec|per_second|ttft|tps|time_info|timings?)([._].*)?
    # What was used beside what is billed: Cohere's tokens, xAI's context, and Groq's hardware.
    | (tokens|context_details)\.\w+_tokens | [ds]ram_cached_tokens
    # Parts of a count that are billed at that count's own rate.
    | .*_details\.(text|(accepted|rejected)_prediction)_tokens
    | (prompt|input)_tokens_details\.(video|multimodal)_tokens
    # Gemini bills an unspecified modality as text, and its JSON may leave that name out.
    | .*_details\.((text|modality_unspecified)\.)?token_count
    | (prompt|cache|tool_use_prompt)_tokens_details\.(video|document)\.token_count
    | .*\.(ephemeral_5m_input|ttl_30m)_tokens
    # Anthropic charges only tokens for fetching a page, and OpenRouter's tallies repeat its tools.
    | server_tool_use(_details)?\.(web_fetch_requests|tool_calls_(requested|executed))
    # The stated cost, its parts, and a gateway's guess at it.
    | cost | total_cost | estimated_cost | cost_in_usd_ticks | cost\..* | cost_details\..*
    | .*\.cost_estimate
    """,
    re.VERBOSE,
)

# Where a usage object states its cost. xAI's ticks and OpenRouter's own keys need arithmetic.
STATED_COSTS = ("cost", "cost.total_cost", "estimated_cost")

# Anthropic bills a refusal that comes before any output only in these categories.
BILLED_REFUSALS = frozenset({"bio", "frontier_llm", "reasoning_extraction"})

TIERS = ("service_tier", "traffic_type", "speed", "inference_geo")
STANDARD_TIERS = frozenset(
    {"default", "standard", "auto", "on_demand", "global", "not_available", "unspecified"}
)
# Gemini and Vertex write a tier as ON_DEMAND_FLEX or SERVICE_TIER_FLEX.
TIER_PREFIX = re.compile(r"^(on_demand|service_tier|traffic_type)_")
