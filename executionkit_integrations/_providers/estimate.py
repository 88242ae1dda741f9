"""The size of a request or a reply: its likely tokens, and the most that it can be billed as."""

import json
import math
from collections.abc import Mapping
from fractions import Fraction
from typing import Any

from . import media
from .fields import MAPPINGS, part
from .tokens import Tokenizer, count_tokens, tokenize

HIDDEN_PROMPT_TOKENS = 1000

# Tokens for one item as (expected, worst). Its encoded length says nothing about its cost.
_IMAGE = (1_000, 10_000)
_FILE = (3_000, 20_000)
_MEDIA_TYPES = {
    **dict.fromkeys(("image", "image_url", "input_image"), _IMAGE),
    **dict.fromkeys(("file", "input_file", "document", "media", "video", "video_url"), _FILE),
    **dict.fromkeys(("audio", "input_audio", "audio_url"), _FILE),
}
_GEMINI_MEDIA = ("inline_data", "inlineData", "file_data", "fileData")
_BEDROCK_MEDIA = ("image", "image_url", "document", "video", "audio")
_TOOL_CALLS = ("tool_use", "tool_call", "function")
# A tool's arguments and results are the user's own JSON, whose keys say nothing about media.
_TOOL_DATA = ("args", "arguments", "input", "response", "json")
_FRAMING = ("type", "index", "id", "cache_control")

_JSON_BYTES_PER_MESSAGE = 32
_TOKENS_PER_MESSAGE = 4
_TOKENS_PER_REQUEST = 3


class Content:
    """The text and media of a request or a reply. It stays in memory, for one call."""

    def __init__(self, texts: list[str] | None = None, messages: int = 0) -> None:
        self.texts = texts or []
        self.messages = messages
        # Of all that is not in `texts`: media, and text that is given as tokens.
        self._likely_other_tokens = self._most_other_tokens = 0
        self.caches_for_an_hour = False
        self.extras: list[dict[str, Any]] = []  # The options that may ask for an `Extra`.

    def add(self, value: Any) -> None:
        """Add text, content blocks, tool calls or schemas, in any provider's JSON form."""
        if isinstance(value, str):
            self.texts.append(value)
        elif isinstance(value, list) and value and all(type(item) is int for item in value):
            self.add_tokens(len(value), len(value))  # OpenAI's APIs take a text as its tokens too.
        elif isinstance(value, (list, tuple)):
            for item in value:
                self.add(item)
        elif isinstance(value, MAPPINGS):
            self._add_block(value)
        elif isinstance(value, bytes):
            self.add_media("file")
        elif value is not None:
            self.add_schema(value)

    def add_messages(self, messages: list[Any]) -> None:
        """Add the messages of a wire body, without the framing that their number stands for."""
        for message in messages:
            self.messages += isinstance(message, dict)
            if not isinstance(message, dict) or "type" in message:
                self.add(message)
                continue
            for key, value in message.items():
                if key != "role":
                    self.add({key: value} if key == "images" else value)

    def add_schema(self, value: Any) -> None:
        """Add what is sent as JSON and holds no media, such as tools and their arguments."""
        try:
            text = json.dumps(value, ensure_ascii=False, separators=(",", ":"), default=_jsonable)
        except (TypeError, ValueError):
            text = str(value)
        self.texts.append(text)
        for tool in value if isinstance(value, list) else ():
            self.note_caching(tool)

    def add_media(self, kind: str) -> None:
        self.add_tokens(*_MEDIA_TYPES.get(kind, _FILE))

    def note_caching(self, block: Any) -> None:
        control = part(block, "cache_control")
        if control and part(control, "ttl") == "1h":
            self.caches_for_an_hour = True

    def with_only(self, texts: list[str]) -> "Content":
        """These of its texts, each in a message of its own, with all of its media."""
        kept = Content(texts, min(len(texts), self.messages))
        kept.add_tokens(self._likely_other_tokens, self._most_other_tokens)
        return kept

    def most_tokens(self, tokenizer: Tokenizer | None = None, margin: float | None = None) -> int:
        """The most input that this can be billed as.

        No text takes more tokens than it has bytes. With a margin, the user vouches that none
        takes more than the tokenizer's count times `1 + margin`.
        """
        counted = None if margin is None else tokenize(" ".join(self.texts), tokenizer)
        if margin is None or counted is None:
            size = len("".join(self.texts).encode(errors="replace"))
            return size + self.messages * _JSON_BYTES_PER_MESSAGE + self._most_other_tokens
        counted += self.messages * _TOKENS_PER_MESSAGE
        return math.ceil(counted * (1 + Fraction(str(margin)))) + self._most_other_tokens

    def likely_tokens(self, tokenizer: Tokenizer | None) -> int:
        tokens = count_tokens(" ".join(self.texts), tokenizer)
        if self.messages:
            tokens += self.messages * _TOKENS_PER_MESSAGE + _TOKENS_PER_REQUEST
        return tokens + self._likely_other_tokens

    def add_tokens(self, likely: int, most: int) -> None:
        self._likely_other_tokens += likely
        self._most_other_tokens += most

    def _add_block(self, block: Mapping[Any, Any]) -> None:
        self.note_caching(block)
        kind = _kind_of(block)
        if kind in _MEDIA_TYPES and not _holds_text(block, kind):
            self._add_media_block(block, kind)
            return
        if kind in _TOOL_CALLS:
            self.add_schema(block)
            return
        for key, value in block.items():
            if key == "images" and isinstance(value, list):  # Ollama's and Cohere's.
                for _ in value:
                    self.add_media("image")
            elif key not in _FRAMING:
                if not kind:
                    self.texts.append(str(key))
                if key in _TOOL_DATA and isinstance(value, Mapping):
                    self.add_schema(value)
                else:
                    self.add(value)

    def _add_media_block(self, block: Mapping[Any, Any], kind: str) -> None:
        self.texts += media.captions_of(block)
        text = media.text_of_file(block)
        if text is None:
            self.add_media(kind)
            self.extras.append({"media": f"{kind} {media.type_of(block)}"})
        else:
            self.texts.append(text)


def _kind_of(block: Mapping[Any, Any]) -> str:
    """A block's type; "" if it has none. Bedrock and Gemini name their media by its key."""
    kind = block.get("type")
    if isinstance(kind, str):
        return kind
    if any(block.get(key) for key in _GEMINI_MEDIA):
        return "media"
    return next((key for key in _BEDROCK_MEDIA if isinstance(block.get(key), Mapping)), "")


def _holds_text(block: Mapping[Any, Any], kind: str) -> bool:
    """Whether a document is given as plain text, which is billed by its length."""
    source = block.get("source") or part(block.get(kind), "source") or block
    if not isinstance(source, Mapping):
        return False
    is_typed_so = source.get("type") in ("text", "content") or source.get("source_type") == "text"
    return is_typed_so or (source is not block and ("text" in source or "content" in source))


def _jsonable(value: Any) -> Any:
    if isinstance(value, type) and hasattr(value, "model_json_schema"):
        return value.model_json_schema()
    return dict(value) if isinstance(value, Mapping) else str(value)
