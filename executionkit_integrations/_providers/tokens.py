"""How many tokens a text takes, with no tokenizer to download."""

import math
import re
import string
from collections.abc import Callable, Sized

Tokenizer = Callable[[str], int | Sized]

_LETTERS = string.ascii_letters.encode()
_PUNCTUATION = (string.punctuation + "\r\n").encode()
# Slightly below the mean of English prose, as a low estimate would let one more call past a cap.
_LETTERS_IN_A_TOKEN = 4.1
_TOKENS_FOR_A_MARK = 0.7
# Each of these takes about one token: up to three digits, the space before a number, and a capital
# inside a word, of which encoded data has many.
_WHOLE_TOKENS = re.compile(r"[0-9]{1,3}| (?=[0-9])|[a-z](?=[A-Z])")

# Tokens for each character outside ASCII. The figures lie between those of OpenAI's o200k and
# cl100k encodings, and within two times of o200k's.
_SCRIPTS = (
    (re.compile("[\u0080-\u036f\u1e00-\u1eff\u2000-\u206f]+"), 1.2),  # Accents and punctuation.
    (re.compile("[\u0400-\u052f]+"), 0.42),  # Cyrillic.
    (re.compile("[\u0370-\u03ff\u0530-\u06ff\u10a0-\u10ff]+"), 0.6),  # Greek to Arabic; Georgian.
    # The scripts of South and South-East Asia, apart from Odia, Lao and Tibetan.
    (re.compile("[\u0900-\u0aff\u0b80-\u0e7f\u1000-\u109f\u1780-\u17ff]+"), 0.6),
    (re.compile("[\u3000-\u30ff\u4e00-\u9fff\uac00-\ud7af\uff00-\uffef]+"), 0.85),  # East Asia.
)
_TOKENS_FOR_A_RARE_CHARACTER = 2  # Such as an emoji. Tokenizers spell these out in bytes.


def count_tokens(text: str, tokenizer: Tokenizer | None) -> int:
    """The tokenizer's count if there is one, or else an estimate."""
    counted = tokenize(text, tokenizer)
    if counted is not None:
        return counted
    plain = text.encode("ascii", errors="ignore")
    letters = len(plain) - len(plain.translate(None, _LETTERS))
    marks = len(plain) - len(plain.translate(None, _PUNCTUATION))
    tokens = letters / _LETTERS_IN_A_TOKEN + marks * _TOKENS_FOR_A_MARK
    tokens += len(_WHOLE_TOKENS.findall(text))
    rare = len(text) - len(plain)
    for script, tokens_for_each in _SCRIPTS if rare else ():
        characters = sum(map(len, script.findall(text)))
        tokens += characters * tokens_for_each
        rare -= characters
    return math.ceil(tokens + rare * _TOKENS_FOR_A_RARE_CHARACTER)


def tokenize(text: str, tokenizer: Tokenizer | None) -> int | None:
    """The tokenizer's count. None if there is no tokenizer, or it fails."""
    if not tokenizer or not text:
        return None
    try:
        tokens = tokenizer(text)
        count = tokens if isinstance(tokens, int) else len(tokens)
    except Exception:
        return None  # tiktoken, for one, refuses some text; an estimate must not break the call.
    return count if count >= 0 else None
