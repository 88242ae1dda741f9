"""The price of images and audio, from what OpenAI's client sends and gets."""

import json

import openai
import pytest
import requests

from executionkit_integrations import Rates, UnknownModelError
from executionkit_integrations._pricing.media_quote import MediaQuote
from executionkit_integrations._pricing.price_list import PriceList
from executionkit_integrations._providers.apis import find_api
from executionkit_integrations._providers.media_requests import form_fields, media_request
from executionkit_integrations._providers.replies import read_reply
from tests.loopback import Reply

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
def quoted(provider):
    """Makes a call. Returns its quote and its reply, as the watcher would have them."""

    def call(name, rates, **given):
        seen = []
        hooks = {
            "request": [lambda request: seen.append(form_fields(request.stream))],
            "response": [seen.append],
        }
        with openai.DefaultHttpxClient(event_hooks=hooks) as http:
            CALLS[name](
                openai.OpenAI(base_url=provider.openai_url, api_key="k", http_client=http), **given
            )
        [form, response], [sent] = seen, provider.requests
        api, body = find_api(sent.path), form or sent
        assert (form is None) == ("json" in sent.headers["content-type"])
        media = media_request(api.kind, body)
        quote = MediaQuote(PriceList(1e-6, 1e-6, 1e-6, rates), api.model(sent.path, body), media)
        is_json = response.headers["content-type"] == "application/json"
        return quote, read_reply(json.loads(response.content) if is_json else None, kind=api.kind)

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
    provider, quoted, name, model, rates, parts, cost, is_exact, missing
):
    provider.reply = Reply(input_tokens=1000, output_tokens=1000, **parts)
    quote, reply = quoted(name, {model: rates}, model=model)
    priced = quote.cost(reply)
    assert (priced.tally.cost, not priced.tally.estimated) == (round(cost * 1e12), is_exact)
    assert [missing in each for each in priced.warnings] == ([True] if missing else [])
    assert priced.tally.cost <= quote.worst_case()


@pytest.mark.parametrize(
    ("name", "given", "key"),
    [
        ("draw", {"model": "gpt-image-1"}, "gpt-image-1"),
        ("hear", {"model": "gpt-4o-transcribe"}, "gpt-4o-transcribe"),
        ("draw", {}, "image"),
    ],
)
def test_chat_and_embedding_rates_never_price_them(quoted, name, given, key):
    quote, reply = quoted(name, {"gpt-*": BY_TOKENS}, **given)
    with pytest.raises(UnknownModelError, match=rf"Add rates\['{key}'\]"):
        quote.worst_case()
    priced = quote.cost(reply)
    assert (priced.tally.cost, priced.rate_key, len(priced.warnings)) == (0, None, 1)


def test_a_form_is_read_from_its_bytes():

    form = {"data": {"model": "whisper-1", "n": 2}, "files": {"file": FILE}}
    body = requests.Request("POST", "http://localhost/", **form).prepare().body
    assert form_fields(body) == {"model": "whisper-1", "n": "2"}
