"""Estimates of text, against the o200k encoding that LlamaIndex ships."""
# ruff: noqa: RUF001 (the texts are in other scripts on purpose)

import base64
import random
from pathlib import Path

import llama_index.core
import pytest
import tiktoken

from executionkit_integrations import BudgetExceededError, CostWarning
from tests.loopback import Reply
from tests.providers.drivers import LangChain, LlamaIndex, run

TEXTS = {
    "English": "The weather was fine today, so we walked to the park. ",
    "Polish": "Dziś była ładna pogoda, więc poszliśmy na spacer do parku. ",
    "Vietnamese": "Hôm nay trời đẹp nên chúng tôi đã đi dạo trong công viên. ",
    "Russian": "Сегодня была хорошая погода, поэтому мы пошли гулять в парк. ",
    "Greek": "Σήμερα ο καιρός ήταν καλός, οπότε περπατήσαμε μέχρι το πάρκο. ",
    "Arabic": "كان الطقس جميلا اليوم، لذلك ذهبنا في نزهة إلى الحديقة. ",
    "Hindi": "आज मौसम अच्छा था, इसलिए हम पार्क में टहलने गए। ",
    "Tamil": "இன்று வானிலை நன்றாக இருந்ததால் நாங்கள் பூங்காவிற்கு நடந்து சென்றோம். ",
    "Thai": "วันนี้อากาศดี เราจึงไปเดินเล่นที่สวนสาธารณะ ",
    "Amharic": "ዛሬ አየሩ ጥሩ ስለነበር ወደ መናፈሻው ሄድን። ",
    "Chinese": "今天天气很好，所以我们去公园散步了。",
    "Japanese": "今日は天気が良かったので、公園へ散歩に行きました。",
    "Korean": "오늘 날씨가 좋아서 우리는 공원에 산책하러 갔습니다. ",
    "emoji": "😀🎉🚀🔥🌳",
    "digits": "3 1 4 1 5 9 2 6 ",
    "base64": base64.b64encode(random.Random(0).randbytes(60)).decode(),
}


@pytest.fixture(scope="module")
def encode():
    cache = Path(llama_index.core.__file__).parent / "_static/tiktoken_cache"
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TIKTOKEN_CACHE_DIR", str(cache))
        return tiktoken.get_encoding("o200k_base").encode


@pytest.mark.parametrize(
    ("framework", "script"), [(LlamaIndex, "English"), *((LangChain, script) for script in TEXTS)]
)
def test_a_stream_without_usage_is_estimated_within_two_times(provider, framework, script, encode):
    text = TEXTS[script] * 10
    provider.reply = Reply(text, usage="never")
    with framework.handler(input_rate=1e-6, output_rate=1e-6) as handler, pytest.warns(CostWarning):
        run(framework, framework.models.openai_chat(provider), streamed=True, prompt=text)
    usage, true_count = handler.tracker.usage, len(encode(text))
    assert true_count / 2 <= usage.input_tokens <= true_count * 2
    assert true_count / 2 <= usage.output_tokens <= true_count * 2


def test_a_tokenizer_that_fails_reserves_by_bytes_despite_its_margin(provider):
    def call_with(tokenizer):
        options = {"max_cost": 0.05, "stop": "before_limit", "tokenizer_margin": 0.2}
        with LangChain.handler(input_rate=1e-6, output_rate=0, tokenizer=tokenizer, **options):
            LangChain.call(LangChain.models.openai_chat(provider, max_tokens=10), "word " * 20_000)

    with pytest.raises(BudgetExceededError):
        call_with(int)
    call_with(str.split)
    assert len(provider.bill) == 1
