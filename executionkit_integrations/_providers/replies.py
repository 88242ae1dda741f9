"""Where a provider's reply, whole or streamed, says what it is billed for."""

import re
from collections.abc import Mapping
from typing import Any

from .._values.usage import CallUsage, Reply
from .apis import Kind
from .counts import read_counts, shape_of
from .fields import amount, fields_of, flatten, given_fields, part, text_at, values_at
from .output import is_dashscopes, output_text, shows_output, unwrap
from .shapes import BILLED_REFUSALS
from .tokens import count_tokens
from .tools import ToolUse

# Fields of an event that hold the reply, or the part of it that has the usage.
_ENVELOPES = ("message", "response", "delta", "x_groq", "message_stop")
_USAGE = ("usage", "usage_metadata", "token_usage", "meta", "amazon-bedrock-invocation_metrics")
# Ollama, Bedrock's Titan and watsonx's embeddings have counts among the reply's own fields.
_LOOSE_COUNTS = (
    *("prompt_eval_count", "prompt_eval_cached_count", "eval_count"),
    *("input_text_token_count", "input_token_count"),
)
_MODELS = (
    *("model", "model_id", "model_version", "model_name"),
    "trace.prompt_router.invoked_model_id",
)
_MODEL_PREFIX = re.compile(r"^(models/|arn:[^/]*(foundation-model|inference-profile)/)")
_TIERS = ("service_tier", "service_tier.type", "performance_config.latency")
_CHOICES = ("choices", "candidates", "output", "output.choices")
_OPENING_EVENTS = ("message_start", "response.created", "response.in_progress")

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
# Only Azure sends these, and there the name asked for is a deployment's.
_AZURE_HEADERS = {"azureml-model-session", "x-ms-deployment-name"}
_AZURE_FIELDS = {"prompt_filter_results", "content_filters"}

_MOST_REFUSERS = 16
# An embedding model has prices of its own for these, which no rate states.
_OTHER_MEDIA = re.compile(r"\.(video|document)")

# What shows in the JSON of a stream's event that it is worth parsing. This is searched for in every
# chunk, and is twice as fast if each alternative starts with a plain letter.
_MATTERS = re.compile(
    rb"""
    "(?: usage (_?[mM]etadata)? "\s*:\s*\{ | token_?[uU]sage "\s*:\s*\{ | meta "\s*:\s*\{
    | amazon-bedrock-invocation | eval_?[cC]ount | billed_?[uU]nits | bytes "\s*:\s*"
    | finish_?[rR]eason "\s*:\s*" | stop_?[rR]eason "\s*:\s*"guardrail
    | background "\s*:\s*true | fallback" | executed_?[tT]ools "\s*:\s*\[
    | grounding_?[mM]etadata | url_?[cC]ontext_?[mM]etadata | code_?[eE]xecution_?[rR]esult )
    """,
    re.VERBOSE,
)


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
        self._asked = asked
        self._choices = choices
        self._finished_choices: set[float] = set()
        self._said = Reply(is_deployment=is_deployment)  # All of the reply but its counts.
        self._usage: dict[str, Any] = {}
        self._tiers: list[Any] = []
        self._header_tiers: list[str] = []
        self._cost_in_header: float | None = None
        self._tools = ToolUse()
        self._billed_refusers: set[str] = set()
        self._is_blocked = False
        self._has_failed = False
        self._has_output = False
        self._is_http_reply = False  # A framework also hands over bodies of errors that are billed.
        self._is_whole = False

    def note_headers(self, headers: Mapping[str, str]) -> None:
        given = {str(name).lower(): value for name, value in headers.items()}
        self._is_http_reply = True
        self._usage = {count: given[key] for key, count in _COUNT_HEADERS.items() if key in given}
        self._header_tiers = [given[name] for name in _TIER_HEADERS if name in given]
        self._cost_in_header = amount(given.get("x-litellm-response-cost"))
        self._said.id = given.get("x-amzn-requestid", "")
        self._said.is_deployment |= not _AZURE_HEADERS.isdisjoint(given)

    def wants(self, raw: bytes) -> bool:
        """Whether to feed a stream's event. Most tell nothing, and need not be parsed.

        An error is free only before any output, so all are wanted until the model has begun.
        """
        return not self._has_output or _MATTERS.search(raw) is not None

    def read_whole(self, body: Any) -> Reply:
        # Gemini's streams without server-sent events are one JSON list of events.
        for event in body[:-1] if isinstance(body, list) else ():
            self.feed(event)
        self._is_whole = not _is_event(body)
        self.feed(body[-1] if isinstance(body, list) and body else body)
        reply = self.reply()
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
            self._note_event(given_fields(unwrap(event)))
        except Exception:
            self._said.doubt = "a part of its reply could not be read."

    def reply(self) -> Reply:
        """What the events so far add up to."""
        said = self._said
        try:
            searches = self._tools.searches(said.model or self._asked)
            counts, tiers = self._tools.billed_part(self._usage), self._tiers + self._header_tiers
            reply = read_counts(counts, tiers, searches, self._billed_refusers)
        except Exception:
            reply = Reply(doubt="its usage could not be read.")
        if self._came_to_nothing(reply):
            return Reply(CallUsage(), said.model, said.id, is_unbilled=True)
        reply = self._tools.added_to(reply)
        reply.model, reply.id = reply.model or said.model, said.id
        reply.doubt = reply.doubt or said.doubt
        reply.is_deployment = said.is_deployment
        reply.is_running = said.is_running and not self._is_whole
        reply.is_queued = said.is_queued and reply.usage is None
        reply.is_unbilled = said.is_unbilled and not (reply.usage and reply.usage.output_tokens)
        if reply.usage and said.is_running:
            reply.usage = reply.usage._replace(stated_cost=None)  # It leaves out the stream's rest.
        if reply.usage and self.kind in ("embedding", "rerank"):
            reply.usage = _as_embedding(reply.usage)
            counted = [path for path, value in flatten(self._usage).items() if amount(value)]
            reply.unknown_fields += tuple(filter(_OTHER_MEDIA.search, counted))
        return reply

    def _came_to_nothing(self, counted: Reply) -> bool:
        """Whether it is an error before any output, or a prompt that a guardrail blocked."""
        usage = counted.usage or CallUsage()
        if counted.doubt or self._said.doubt or counted.passes or usage.stated_cost:
            return False
        if self._is_blocked:
            # A reply that was blocked is billed, and only its counts tell the two apart.
            return (self._is_whole or bool(self._usage)) and not usage.output_tokens
        # Anthropic's opening counts are no bill, but an error's own counts are.
        has_no_bill = self._said.is_running or not usage.input_tokens + usage.output_tokens
        return self._has_failed and self._is_http_reply and has_no_bill and not self._has_output

    @property
    def _is_finished(self) -> bool:
        return self._is_whole or len(self._finished_choices) >= self._choices

    def _note_event(self, event: Mapping[str, Any]) -> None:
        if not self._is_finished:
            # Some servers repeat a choice's reason, so each choice counts once, by its index.
            for choice in (event, *values_at(event, *_CHOICES)):
                if text_at(choice, "finish_reason") not in ("", "null"):  # "null" is DashScope's.
                    self._finished_choices.add(amount(part(choice, "index")) or 0)
        if event.get("error") or event.get("type") in ("error", "response.failed"):
            self._has_failed = True
        # A whole reply is searched for output only if it has an error.
        if not self._has_output and (self._has_failed or not self._is_whole):
            self._has_output = shows_output(event)
        parts = [event, *(given_fields(event[name]) for name in _ENVELOPES if name in event)]
        # Bedrock's last event is called metadata. Elsewhere that holds the user's own labels.
        if "metadata" in event and fields_of(part(event["metadata"], "usage")):
            parts.append(given_fields(event["metadata"]))
        for fields in parts:
            self._note_names(fields)
            self._tools.note(fields)
            self._note_refusals(fields)
            self._note_usage(_usage_in(fields), event)

    def _note_names(self, fields: Mapping[str, Any]) -> None:
        said = self._said
        said.model = _MODEL_PREFIX.sub("", text_at(fields, *_MODELS)) or said.model
        said.id = said.id or text_at(fields, "id", "response_id", "generation_id")
        said.is_deployment |= not _AZURE_FIELDS.isdisjoint(fields)
        self._tiers = values_at(fields, *_TIERS) or self._tiers
        if "status" in fields:
            is_running_job = fields["status"] == "in_progress" and fields.get("background") is True
            said.is_queued = fields["status"] == "queued" or is_running_job

    def _note_refusals(self, fields: Mapping[str, Any]) -> None:
        self._is_blocked |= fields.get("stop_reason") == "guardrail_intervened"
        self._is_blocked |= fields.get("amazon-bedrock-guardrail_action") == "INTERVENED"
        if fields.get("stop_reason") == "refusal" and "stop_details" in fields:
            self._said.is_unbilled = text_at(fields, "stop_details.category") not in BILLED_REFUSALS
        for block in values_at(fields, "content", "content_block"):
            is_billed = text_at(block, "trigger.category") in BILLED_REFUSALS
            if is_billed and len(self._billed_refusers) < _MOST_REFUSERS:
                self._billed_refusers.add(text_at(block, "from.model", "from_.model"))

    def _note_usage(self, usage: dict[str, Any], event: Mapping[str, Any]) -> None:
        if not usage:
            return
        if self._usage and not shape_of(usage) and shape_of(self._usage):
            usage = self._usage | usage  # Groq has statistics of its hardware under this name too.
        elif event.get("type") == "message_delta":
            usage = _updated(self._usage, usage)
        elif "input_token_count" in usage and "input_tokens" in self._usage:
            return  # Bedrock's metrics say less than the model's own usage did.
        elif self._usage and "billed_units" not in usage and not any(map(amount, usage.values())):
            return  # Some servers follow the real counts with zeros.
        self._usage = usage
        self._said.is_running = self._is_running_total(event, usage)
        self.has_early_counts = "choices" in event and not self._is_finished

    def _is_running_total(self, event: Mapping[str, Any], usage: Mapping[str, Any]) -> bool:
        if event.get("type") in _OPENING_EVENTS:
            return True
        if self._is_finished:
            return False
        if event.get("choices"):
            return bool(output_text(event)) or not usage.get("completion_tokens")
        return "candidates" in event or is_dashscopes(event)


def _usage_in(fields: Mapping[str, Any]) -> dict[str, Any]:
    for name in filter(fields.get, _USAGE):
        usage = given_fields(fields[name])
        if name == "meta":  # Cohere's also holds the API's version, and others' anything.
            usage = {"billed_units": usage["billed_units"]} if "billed_units" in usage else {}
        if usage:
            return usage
    if vertex_counts := values_at(fields, "predictions.embeddings.statistics.token_count"):
        return {"total_tokens": sum(vertex_counts)}
    return {name: fields[name] for name in _LOOSE_COUNTS if name in fields}


def _updated(opening: Mapping[str, Any], closing: Mapping[str, Any]) -> dict[str, Any]:
    """Anthropic's last event repeats only some counts, and some proxies put 0 for the rest."""
    if closing.get("input_tokens") or closing.get("cache_read_input_tokens"):
        return {**opening, **closing}
    return {**opening, **{name: value for name, value in closing.items() if value}}


def _as_embedding(usage: CallUsage) -> CallUsage:
    return CallUsage(
        embedding_tokens=usage.input_tokens + usage.output_tokens,
        audio_input_tokens=usage.audio_input_tokens,
        image_input_tokens=usage.image_input_tokens,
        searches=usage.searches,
        service_tiers=usage.service_tiers,
        stated_cost=usage.stated_cost,
    )


def _is_event(body: Any) -> bool:
    fields = fields_of(body)
    name = str(fields.get("object") or fields.get("type"))
    return name in ("chat.completion.chunk", "message_start") or name.startswith("response.")
