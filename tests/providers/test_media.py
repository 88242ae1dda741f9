"""The price of images and audio, from what OpenAI's client sends and gets."""

import openai
import pytest
import requests

from executionkit_integrations import Rates, UnknownModelError
from tests.loopback import Reply
from tests.providers.drivers import LangChain
from tests.wire.helpers import cost_warnings

FILE = ("file.bin", b'name="model"')
BY_TOKENS = Rates.per_million(input=5, output=40)
BY_THE_PIECE = Rates(input=0, output=0, per_request=0.04)
FOR_IMAGES = Rates.per_million(input=5, output=1, image_input=10, image_output=40, per_request=1)
FOR_AUDIO = Rates.per_million(input=2, output=10, audio_input=6)

CALLS = {
    "draw": lambda client, **given: client.images.generate(prompt="A fox.", n=2, **given),
    "edit": lambda client, **given: client.images.edit(image=FILE, prompt="A fox.", n=2, **given),
    "speak": lambda client, **given: client.audio.speech.create(input="Hi", voice="ash", **given),
    "hear": lambda client, **given: client.audio.transcriptions.create(file=FILE, **given),
}


@pytest.fixture
def charge(provider):
    """Makes a call. Returns its record, and its warnings."""

    def call(name, rates, max_cost=None, **given):
        flat = {"input_rate": 1e-6, "output_rate": 1e-6, "embedding_rate": 1e-6}
        handler = LangChain.handler(rates=rates, max_cost=max_cost, **flat)
        client = openai.OpenAI(base_url=provider.openai_url, api_key="k")
        with cost_warnings() as warned, handler, client:
            CALLS[name](client, **given)
        [record] = handler.tracker.calls()
        return record, warned

    return call


@pytest.mark.parametrize(
    ("name", "model", "rates", "parts", "cost", "is_exact", "missing"),
    [
        ("draw", "gpt-image-1", BY_TOKENS, {}, 0.085, True, None),
        ("edit", "gpt-image-1", FOR_IMAGES, {"image_input_tokens": 600}, 0.088, True, None),
        (
            "edit",
            "gpt-image-1",
            BY_TOKENS,
            {"image_input_tokens": 600},
            0.085,
            False,
            "image_input=",
        ),
        ("draw", "gpt-image-1", BY_THE_PIECE, {}, 0.08, False, None),
        ("edit", "dall-e-2", BY_THE_PIECE, {}, 0.08, False, None),
        ("hear", "gpt-4o-transcribe", FOR_AUDIO, {"audio_input_tokens": 900}, 0.0156, True, None),
        ("hear", "whisper-1", BY_THE_PIECE, {}, 0.04, False, None),
        ("speak", "tts-1", BY_THE_PIECE, {}, 0.04, False, None),
        (
            "speak",
            "tts-1",
            Rates.per_million(input=15, output=0),
            {},
            0.00003,
            False,
            "per_request=",
        ),
        ("speak", "local", Rates(input=0, output=0), {}, 0, True, None),
    ],
)
def test_counts_set_the_price_or_else_the_fee(
    provider, charge, name, model, rates, parts, cost, is_exact, missing
):
    provider.reply = Reply(input_tokens=1000, output_tokens=1000, **parts)
    record, warned = charge(name, {model: rates}, max_cost=10, model=model)
    assert (float(record.cost), not record.estimated) == (cost, is_exact)
    assert [missing in each for each in warned] == ([True] if missing else [])


@pytest.mark.parametrize(
    ("name", "given", "key"),
    [
        ("draw", {"model": "gpt-image-1"}, "gpt-image-1"),
        ("hear", {"model": "gpt-4o-transcribe"}, "gpt-4o-transcribe"),
        ("draw", {}, "image"),
    ],
)
def test_chat_and_embedding_rates_never_price_them(provider, charge, name, given, key):
    rates = {"gpt-*": BY_TOKENS}
    with pytest.raises(UnknownModelError, match=rf"Add rates\['{key}'\]"):
        charge(name, rates, max_cost=10, **given)
    assert not provider.requests
    record, warned = charge(name, rates, **given)
    assert (record.cost, record.rate_key, len(warned)) == (0, None, 1)


def test_a_form_is_read_from_its_bytes(provider):
    url = f"{provider.openai_url}/audio/transcriptions"
    with LangChain.handler(rates={"whisper-1": BY_THE_PIECE}) as handler:
        requests.post(url, data={"model": "whisper-1"}, files={"file": FILE}, timeout=10)
    assert handler.tracker.total_cost == 0.04
