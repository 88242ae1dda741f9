import json
import re

import pytest

from executionkit_integrations._providers.replies import ReplyReader
from tests.providers import hard_replies
from tests.providers.drivers import LangChain, LlamaIndex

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
    reader = ReplyReader()
    for event in report["usage"]:
        reader.feed(_as_event(event))
    reply = reader.reply()
    assert (reply.doubt, reply.unknown_fields) == ("", ())
    counts_input = re.search(
        r'(prompt|input|completion)_?token(s|count)": [1-9]', json.dumps(report).lower()
    )
    assert bool(reply.usage) == bool(counts_input)


def _as_event(recorded):
    """A report is stored under its path in the event, such as "message.usage"."""
    event = {}
    for path, usage in recorded.items():
        envelope, _, name = path.rpartition(".")
        event |= {envelope: {name: usage}} if envelope else {name: usage}
    return event
