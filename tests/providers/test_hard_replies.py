import json
import re

import httpx
import pytest

from tests.providers import hard_replies
from tests.providers.drivers import LangChain, LlamaIndex
from tests.wire.helpers import CHAT, cost_warnings

whole_and_streamed = pytest.mark.parametrize("streamed", [False, True], ids=["whole", "streamed"])


@whole_and_streamed
@pytest.mark.parametrize("framework", [LangChain, LlamaIndex])
@pytest.mark.parametrize("case", hard_replies.cases("openai-chat", "openai-responses", "gemini"))
def test_a_hard_reply_costs_what_was_billed(case, framework, provider, streamed):
    hard_replies.check(case, framework, provider, streamed)


@whole_and_streamed
@pytest.mark.parametrize("case", hard_replies.cases("anthropic"))
def test_a_hard_reply_from_anthropic_costs_what_was_billed(case, provider, streamed):
    hard_replies.check(case, LangChain, provider, streamed)


@pytest.mark.parametrize("report", hard_replies.lines_of("recorded.jsonl"))
def test_real_usage_raises_no_false_doubt(report):
    events = [json.dumps(_as_event(each)) for each in report["usage"]]
    body = "".join(f"data: {each}\n\n" for each in events) if report["stream"] else events[0]
    content_type = "text/event-stream" if report["stream"] else "application/json"
    reply = httpx.Response(200, text=body, headers={"content-type": content_type})
    client = httpx.Client(transport=httpx.MockTransport(lambda _: reply))
    # A pricing function has a rate for every count, so any warning is about the reply itself.
    handler = LangChain.handler(rates=lambda model, usage: 1)
    with cost_warnings() as warned, handler:
        client.post("http://provider.test/v1/chat/completions", json=CHAT)
    counts_input = re.search(
        r'(prompt|input|completion)_?token(s|count)": [1-9]', json.dumps(report).lower()
    )
    assert ["gave no usage" in each for each in warned] == ([] if counts_input else [True])
    assert handler.tracker.estimated_part == (0 if counts_input else 1)


def _as_event(recorded):
    """A report is stored under its path in the event, such as "message.usage"."""
    event = {}
    for path, usage in recorded.items():
        envelope, _, name = path.rpartition(".")
        event |= {envelope: {name: usage}} if envelope else {name: usage}
    return event
