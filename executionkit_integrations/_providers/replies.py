"""Where a provider's reply, whole or streamed, says what it is billed for."""

import re
from collections.abc import Mapping
from typing import Any

from .._values.usage import CallUsage, Reply
from .apis import Kind
from .counts import has_counts, read_counts
from .fields import Paths, amount, fields_of, flatten, given_fields, part, text_at, values_at
from .output import output_text, shows_output, unwrap
from .shapes import BILLED_REFUSALS
from .tokens import count_tokens
from .tools import ToolUse

# Fields of an event that hold the reply, or the part of it that has the usage.
_ENVELOPES = ("message", "response", "delta", "x_groq", "message_stop")
_USAGE = ("usage", "usage_metadata", "token_usage", "meta", "amazon-bedrock-invocation_metrics")
# Ollama, Bedrock's Titan and watsonx's embeddings have counts among the reply's own fields.
_LOOSE_COUNTS = (
    "prompt_eval_count",
    "prompt_eval_cached_count",
    "eval_count",
    "input_text_token_count",
    "input_token_count",
)

_MODELS = Paths(
    "model", "model_id", "model_version", "model_name", "trace.prompt_router.invoked_model_id"
)
_MODEL_PREFIX = re.compile(r"^(models/|arn:[^/]*(foundation-model|inference-profile)/)")
_IDS = Paths("id", "response_id", "generation_id")
_TIERS = Paths("service_tier", "service_tier.type", "performance_config.latency")
_BLOCKS = Paths("content", "content_block")
_VERTEX_COUNTS = Paths("predictions.embeddings.statistics.token_count")
_CHOICES = Paths("choices", "candidates")
# Only Azure sends these, and there the name asked for is a deployment's.
_AZURE_FIELDS = ("prompt_filter_results", "content_filters")

_TIER_HEADERS = (
    "x-gemini-service-tier",
    "x-amzn-bedrock-service-tier",
    "x-amzn-bedrock-performanceconfig-latency",
)
_COUNT_HEADERS = {
    "x-amzn-bedrock-input-token-count": "input_token_count",
    "x-amzn-bedrock-output-token-count": "output_token_count",
    "x-amzn-bedrock-cache-read-input-token-count": "cache_read_input_token_count",
    "x-amzn-bedrock-cache-write-input-token-count": "cache_write_input_token_count",
}
_COST_HEADER = "x-litellm-response-cost"
_ID_HEADER = "x-amzn-requestid"
_AZURE_HEADERS = ("azureml-model-session", "x-ms-deployment-name")

_MOST_REFUSERS = 16
_GUARDRAIL_ACTION = "amazon-bedrock-guardrail_action"
# An embedding model has prices of its own for these, which no rate states.
_OTHER_MEDIA = re.compile(r"\.(video|document)")

# What shows in an event's JSON that it is worth parsing: a field's name, and how its value starts.
_SIGNS = {
    **dict.fromkeys(_USAGE, r"\{"),
    "finish_reason": '"',
    "bytes": '"',
    "background": "true",
    "eval_count": "",
    "billed_units": "",
    "stop_reason": '"guardrail',
    **dict.fromkeys(("grounding_metadata", "url_context_metadata", "code_execution_result"), ""),
    "executed_tools": r"\[",
}


def _pattern_of(name: str, value_start: str) -> str:
    in_snake_or_camel_case = re.sub(r"_(.)", r"(?i:_?\1)", name)
    return rf'{in_snake_or_camel_case}"\s*:\s*{value_start}'


# A block of the type "fallback" shows in a value, and not in a name.
_ALTERNATIVES = [*(_pattern_of(name, start) for name, start in _SIGNS.items()), 'fallback"']
# This is searched for in every chunk, and matching the first letter apart halves that time. It also
# lets a few other names through, whose events are then parsed for nothing.
_FIRST_LETTERS = "".join(each[0] for each in _ALTERNATIVES)
_OTHER_LETTERS = "|".join(each[1:] for each in _ALTERNATIVES)
_MATTERS = re.compile(f'"[{_FIRST_LETTERS}](?:{_OTHER_LETTERS})'.encode())


def read_reply(body: Any, asked: str = "", is_deployment: bool = False) -> Reply:
    """Read a whole reply, or one event of a stream. The other arguments are `ReplyReader`'s."""
    return ReplyReader(asked, is_deployment=is_deployment).read_whole(body)


def is_litellm_cache_hit(response: Any) -> bool:
    """Whether LiteLLM's reply or stream is from its own cache, with the first call's counts."""
    return part(part(response, "_hidden_params"), "cache_hit") is True


class ReplyReader:
    """Gathers what one reply says, as JSON or as an SDK's objects.

    It needs constant memory, keeps no text and no header, and never raises.

    Args:
        asked: The name of the model in the request.
        is_deployment: Whether that name is known to be an Azure deployment's.
        choices: How many the request asks for. A stream goes on until each has finished.

    Attributes:
        has_early_counts: Whether its counts came before its choices had finished. Some servers
            give no reason to finish, so they may still be the last, if the stream ends well.
    """

    def __init__(
        self, asked: str = "", kind: Kind = "chat", is_deployment: bool = False, choices: int = 1
    ) -> None:
        self.kind = kind
        self.has_early_counts = False
        self._choices = choices
        self._finished_choices: set[float] = set()
        self._asked = asked
        self._is_deployment = is_deployment
        self._model = ""
        self._id = ""
        self._usage: dict[str, Any] = {}
        self._header_tiers: list[str] = []
        self._cost_in_header: float | None = None
        self._tiers: list[Any] = []
        self._tools = ToolUse()
        self._billed_refusers: set[str] = set()
        self._is_waived_refusal = False
        self._is_blocked = False
        self._has_failed = False
        self._has_output = False
        self._sees_the_start = False
        self._is_http_reply = False  # A framework also hands over bodies of errors that are billed.
        self._is_whole = False
        self._is_document = False
        self._is_running = False
        self._is_queued = False
        self._doubt = ""

    def note_headers(self, headers: Mapping[str, str]) -> None:
        self._is_http_reply = True
        for given_name, value in headers.items():
            name = str(given_name).lower()
            if name in _COUNT_HEADERS:
                self._usage[_COUNT_HEADERS[name]] = value
            elif name in _TIER_HEADERS:
                self._header_tiers.append(value)
            elif name in _AZURE_HEADERS:
                self._is_deployment = True
            elif name == _ID_HEADER:
                self._id = value
            elif name == _COST_HEADER:
                self._cost_in_header = amount(value)

    def wants(self, raw: bytes) -> bool:
        """Whether to feed a stream's event. Most tell nothing, and need not be parsed.

        An error is free only before any output, so all are wanted until the model has begun.
        """
        self._sees_the_start = True
        return not self._has_output or _MATTERS.search(raw) is not None

    def read_whole(self, body: Any) -> Reply:
        self._is_whole = not _is_event(body)
        self._is_document = not isinstance(body, list)
        # Gemini's streams without server-sent events are one JSON list of events.
        for event in body if isinstance(body, list) else [body]:
            self.feed(event)
        reply = self.reply()
        reply.is_running &= not self._is_whole
        # A stream's headers are sent before its cost is known, so only here do they count.
        if self._cost_in_header is not None and self._is_whole:
            usage = reply.usage or CallUsage()
            if usage.stated_cost is None:
                reply.usage = usage._replace(stated_cost=self._cost_in_header)
        if reply.usage and not (reply.usage.output_tokens or reply.is_running or reply.is_unbilled):
            text = output_text(body).strip() if self.kind == "chat" else ""
            if text:
                reply.usage = reply.usage._replace(output_tokens=count_tokens(text, None))
                reply.doubt = "its reply has text, but counts no output tokens."
        return reply

    def feed(self, event: Any) -> None:
        try:
            outer = given_fields(unwrap(event))
            parts = [outer]
            for name in _ENVELOPES:
                if name in outer:
                    parts.append(given_fields(outer[name]))
            # Bedrock's last event is called metadata. Elsewhere that holds the user's own labels.
            if "metadata" in outer and fields_of(part(outer["metadata"], "usage")):
                parts.append(given_fields(outer["metadata"]))
            self._note_finished_choices(outer)
            self._has_failed |= outer.get("type") in ("error", "response.failed")
            self._has_failed |= bool(outer.get("error"))
            # The one document of a whole reply is searched for output only if it has an error.
            if not self._has_output and (self._has_failed or not self._is_document):
                self._has_output = shows_output(outer)
            for fields in parts:
                self._note_names(fields)
                self._tools.note(fields)
                self._note_refusals(fields)
                self._note_usage(fields, outer)
        except Exception:
            self._doubt = "a part of its reply could not be read."

    def reply(self) -> Reply:
        """What the events so far add up to."""
        searches = self._tools.searches(self._model or self._asked)
        try:
            tiers = self._tiers + self._header_tiers
            counts = self._tools.billed_part(self._usage)
            reply = read_counts(counts, tiers, searches, self._billed_refusers)
        except Exception:
            reply = Reply(doubt="its usage could not be read.")
        if self._came_to_nothing(reply):
            return Reply(CallUsage(), self._model, self._id, is_unbilled=True)
        reply = self._tools.added_to(reply)
        usage = reply.usage
        if usage and self._is_running:
            usage = usage._replace(stated_cost=None)  # It leaves out the rest of the stream.
        if usage and self.kind in ("embedding", "rerank"):
            usage = _as_embedding(usage)
            reply.unknown_fields += _other_media_in(self._usage)
        reply.usage = usage
        reply.model = reply.model or self._model
        reply.id = self._id
        reply.doubt = reply.doubt or self._doubt
        reply.is_running = self._is_running
        reply.is_queued = self._is_queued and usage is None
        reply.is_unbilled = self._is_waived_refusal and not (usage and usage.output_tokens)
        reply.is_deployment = self._is_deployment
        return reply

    def _came_to_nothing(self, counted: Reply) -> bool:
        """Whether it is an error before any output, or a prompt that a guardrail blocked."""
        usage = counted.usage or CallUsage()
        if counted.doubt or self._doubt or counted.passes or usage.stated_cost:
            return False
        if self._is_blocked:
            # A reply that was blocked is billed, and only its counts tell the two apart.
            return (self._is_whole or bool(self._usage)) and not usage.output_tokens
        # Anthropic's opening counts are no bill, but an error's own counts are.
        has_no_bill = self._is_running or not usage.input_tokens + usage.output_tokens
        has_seen_all = self._is_http_reply and (self._is_whole or self._sees_the_start)
        return self._has_failed and has_no_bill and has_seen_all and not self._has_output

    @property
    def _is_finished(self) -> bool:
        return self._is_whole or len(self._finished_choices) >= self._choices

    def _note_finished_choices(self, event: Mapping[str, Any]) -> None:
        if self._is_finished:
            return
        # Some servers repeat a choice's reason, so each choice counts once, by its index.
        for choice in [event, *_CHOICES.values(event)]:
            if any(values_at(choice, "finish_reason")):
                self._finished_choices.add(amount(part(choice, "index")) or 0)

    def _note_names(self, fields: Mapping[str, Any]) -> None:
        self._model = _MODEL_PREFIX.sub("", _MODELS.text(fields)) or self._model
        self._id = self._id or _IDS.text(fields)
        self._is_deployment |= not fields.keys().isdisjoint(_AZURE_FIELDS)
        self._tiers = _TIERS.values(fields) or self._tiers
        if "status" in fields:
            is_open = fields["status"] in ("queued", "in_progress")
            is_job = fields["status"] == "queued" or fields.get("background") is True
            self._is_queued = is_open and is_job

    def _note_usage(self, fields: Mapping[str, Any], event: Mapping[str, Any]) -> None:
        usage = _usage_in(fields)
        if not usage:
            return
        if self._usage and not has_counts(usage) and has_counts(self._usage):
            usage = self._usage | usage  # Groq has statistics of its hardware under this name too.
        elif event.get("type") == "message_delta":
            usage = _updated(self._usage, usage)
        elif "input_token_count" in usage and "input_tokens" in self._usage:
            return  # Bedrock's metrics say less than the model's own usage did.
        elif self._usage and "billed_units" not in usage and not any(map(amount, usage.values())):
            return  # Some servers follow the real counts with zeros.
        self._usage = usage
        self._is_running = self._is_running_total(event, usage)
        self.has_early_counts = "choices" in event and not self._is_finished

    def _is_running_total(self, event: Mapping[str, Any], usage: Mapping[str, Any]) -> bool:
        if event.get("type") in ("message_start", "response.created", "response.in_progress"):
            return True
        if self._is_finished:
            return False
        if event.get("choices"):
            return bool(output_text(event)) or not usage.get("completion_tokens")
        return "candidates" in event

    def _note_refusals(self, fields: Mapping[str, Any]) -> None:
        self._is_blocked |= fields.get("stop_reason") == "guardrail_intervened"
        self._is_blocked |= fields.get(_GUARDRAIL_ACTION) == "INTERVENED"
        if fields.get("stop_reason") == "refusal" and "stop_details" in fields:
            category = text_at(fields["stop_details"], "category")
            self._is_waived_refusal = category not in BILLED_REFUSALS
        for block in _BLOCKS.values(fields):
            is_billed = text_at(block, "trigger.category") in BILLED_REFUSALS
            if is_billed and len(self._billed_refusers) < _MOST_REFUSERS:
                self._billed_refusers.add(text_at(block, "from.model", "from_.model"))


def _usage_in(fields: Mapping[str, Any]) -> dict[str, Any]:
    for name in filter(fields.get, _USAGE):
        usage = given_fields(fields[name])
        if name == "meta":  # Cohere's also holds the API's version, and others' anything.
            usage = {"billed_units": usage["billed_units"]} if "billed_units" in usage else {}
        if usage:
            return usage
    vertex_counts = _VERTEX_COUNTS.values(fields)
    if vertex_counts:
        return {"total_tokens": sum(vertex_counts)}
    return {name: fields[name] for name in _LOOSE_COUNTS if name in fields}


def _updated(opening: Mapping[str, Any], closing: Mapping[str, Any]) -> dict[str, Any]:
    """Anthropic's last event repeats only some counts, and some proxies put 0 for the rest."""
    if closing.get("input_tokens") or closing.get("cache_read_input_tokens"):
        return {**opening, **closing}
    return {**opening, **{name: value for name, value in closing.items() if value}}


def _as_embedding(usage: CallUsage) -> CallUsage:
    tokens = usage.input_tokens + usage.output_tokens
    return CallUsage(
        embedding_tokens=tokens,
        audio_input_tokens=usage.audio_input_tokens,
        image_input_tokens=usage.image_input_tokens,
        searches=usage.searches,
        service_tiers=usage.service_tiers,
        stated_cost=usage.stated_cost,
    )


def _other_media_in(usage: Mapping[str, Any]) -> tuple[str, ...]:
    counted = [path for path, value in flatten(usage).items() if amount(value)]
    return tuple(filter(_OTHER_MEDIA.search, counted))


def _is_event(body: Any) -> bool:
    fields = fields_of(body)
    name = str(fields.get("object") or fields.get("type"))
    return name in ("chat.completion.chunk", "message_start") or name.startswith("response.")
