"""The served example and a few more graphs, on LangGraph's server and through its client."""

import asyncio
import json
import re
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest
from langgraph_sdk import get_client

from executionkit_integrations import CostTracker
from tests.examples.programs import EXAMPLES, run_example
from tests.loopback import Provider, Reply, ToolCall, runaway
from tests.stores.helpers import wait_until

from .langgraph_server import langgraph_dev

RATES = {"input": 1e-5, "output": 1e-3}
TOKENS = {"input_tokens": 1000, "output_tokens": 90}  # At RATES, a call costs 0.1.
ANSWER = "Paid for."
NO_CREDIT = "You have no credit left."
LONG_HISTORY = [("user", "Hello"), ("assistant", "Hi")] * 4 + [("user", "And now?")]


@pytest.fixture(scope="module")
def server(tmp_path_factory, shared_postgres):
    """One server for all the tests, as it is slow to start. Each test has users of its own."""
    folder = tmp_path_factory.mktemp("served")
    shutil.copytree(EXAMPLES / "served_graph", folder, dirs_exist_ok=True)
    shutil.copy(Path(__file__).with_name("served_graphs.py"), folder)
    config = json.loads((folder / "langgraph.json").read_text())
    for name in ("pausing", "deep", "daily", "blocking"):
        config["graphs"][name] = f"./served_graphs.py:{name}"
    (folder / "langgraph.json").write_text(json.dumps(config))

    database = shared_postgres.create_database()
    store = shared_postgres.url_of(database)
    with Provider() as provider:
        variables = {"STORE": store, "BASE_URL": provider.openai_url, "MODEL": "gpt-4o"}
        variables |= {"INPUT_RATE": str(RATES["input"]), "OUTPUT_RATE": str(RATES["output"])}
        with langgraph_dev(folder, variables) as url:
            yield SimpleNamespace(
                url=url, folder=folder, store=store, provider=provider, blocked_on_purpose=[]
            )
    shared_postgres.drop_database(database)


@pytest.fixture(autouse=True)
def _nothing_blocks(server):
    """A blocking call that our code catches, as in a callback, shows only in the log."""
    log = server.folder / "server.log"
    start = len(log.read_text())
    yield
    written = log.read_text()[start:]
    assert set(re.findall(r"Blocking call to (\S+)", written)) <= set(server.blocked_on_purpose)
    server.blocked_on_purpose.clear()


@pytest.fixture
def provider(server):
    """The server's provider, with an empty bill."""
    server.provider.wait_idle()
    server.provider.bill.clear()
    server.provider.requests.clear()
    server.provider.reply = Reply(ANSWER, **TOKENS)
    return server.provider


@pytest.fixture
def shop(server):
    """The example's budget, as another process sees it."""
    tracker = CostTracker(name="shop", store=server.store)
    yield tracker
    tracker.close()


@pytest.fixture
def acme(server):
    tracker = CostTracker(name="acme", store=f"sqlite:///{server.folder / 'spend.db'}")
    yield tracker
    tracker.close()


@pytest.fixture
async def client(server):
    async with get_client(url=server.url, api_key=None) as client:
        yield client


def as_user(user):
    return {"configurable": {"user_id": user}}


async def ask(client, user, graph="prepaid", thread=None, messages=("Why?",)):
    question = {"messages": list(messages)}
    return await client.runs.wait(thread, graph, input=question, config=as_user(user))


def last_text(state):
    return state["messages"][-1]["content"]


def assert_exact(tracker, cost):
    assert (tracker.total_cost, tracker.estimated_part, tracker.reserved) == (cost, 0, 0)


async def test_this_server_fails_a_run_that_blocks(client, server):
    server.blocked_on_purpose.append("time.sleep")
    with pytest.raises(Exception, match="BlockingError"):
        await ask(client, "anyone", "blocking")


async def test_users_at_once_each_spend_their_own_credit(client, provider, shop):
    calls_paid_for = {"ann": 1, "bob": 2, "cy": 3, "o'neil/é": 4}
    for user, calls in calls_paid_for.items():
        shop.child(user).credit(calls / 10)
    # The model that answers is named after the user, so that the bill can be split by user.
    provider.reply = lambda request: Reply(
        tool_calls=[ToolCall()], model=request["messages"][0]["content"], **TOKENS
    )

    with provider.hold():
        runs = asyncio.gather(*(ask(client, user, messages=[user]) for user in calls_paid_for))
        await asyncio.to_thread(provider.wait_for_held, len(calls_paid_for))
    states = await runs

    assert [last_text(state) for state in states] == [NO_CREDIT] * len(calls_paid_for)
    for user, calls in calls_paid_for.items():
        bill = provider.bill.where(model=user)
        assert len(bill) == calls
        assert_exact(shop.child(user), bill.cost(**RATES))


async def test_a_payment_counts_once_and_the_refused_thread_goes_on(client, provider, shop):
    thread = (await client.threads.create())["thread_id"]
    refusal = (await ask(client, "dee", thread=thread))["messages"][-1]
    assert refusal["content"] == NO_CREDIT
    figures = {"budget": "dee", "spent": 0, "max_cost": 0, "resets_at": None}
    assert refusal["response_metadata"]["budget_exceeded"] == figures
    assert provider.requests == []

    shop.child("dee").credit(0.1, id="payment-1")
    answer = (await ask(client, "dee", thread=thread))["messages"][-1]
    assert answer["content"] == ANSWER
    assert answer["response_metadata"]["budget"] == {"cost": 0.1, "estimated": False}

    shop.child("dee").credit(0.1, id="payment-1")
    assert last_text(await ask(client, "dee", thread=thread)) == NO_CREDIT
    assert len(provider.bill) == 1
    assert_exact(shop.child("dee"), provider.cost(**RATES))


async def test_a_blocked_user_keeps_their_credit_for_later(client, provider, shop):
    eve = shop.child("eve")
    eve.credit(5)
    eve.override_cap(0)
    assert last_text(await ask(client, "eve")) == NO_CREDIT
    assert provider.requests == []

    eve.override_cap(None)
    assert last_text(await ask(client, "eve")) == ANSWER
    assert_exact(eve, provider.cost(**RATES))


async def test_a_request_that_names_no_user_sends_nothing(client, provider):
    # The server fills in an empty user_id.
    with pytest.raises(Exception, match="name must have 1 to 256 characters"):
        await client.runs.wait(None, "prepaid", input={"messages": ["Why?"]})
    assert provider.requests == []


def test_the_commands_that_the_readme_shows(server, provider, shop, monkeypatch):
    monkeypatch.setenv("STORE", server.store)

    def ask_as_fay():
        return run_example("served_graph/ask.py", "fay", "Why?", "--url", server.url).stdout

    assert ask_as_fay() == f"{NO_CREDIT}\n"
    paid = run_example("served_graph/pay.py", "fay", 5, "payment-1")
    assert "spent 0.00 of 5.00" in paid.stdout
    assert ask_as_fay() == f"{ANSWER}\n"
    assert_exact(shop.child("fay"), provider.cost(**RATES))


async def test_a_paused_run_resumes_after_a_payment_and_pays_for_nothing_twice(
    client, provider, shop
):
    async def resume(pause):
        command = {"resume": {pause["id"]: True}}
        return await client.runs.wait(thread, "pausing", command=command, config=as_user("gil"))

    provider.script(*[runaway(**TOKENS)] * 2)
    shop.child("gil").credit(0.1)
    thread = (await client.threads.create())["thread_id"]

    [pause] = (await ask(client, "gil", "pausing", thread))["__interrupt__"]
    figures = {"budget": "gil", "spent": 0.1, "max_cost": 0.1, "resets_at": None}
    assert pause["value"] == {"reason": "Top up to go on.", **figures}
    [pause] = (await resume(pause))["__interrupt__"]
    assert len(provider.requests) == 1

    shop.child("gil").credit(1)
    assert last_text(await resume(pause)) == ANSWER
    assert [len(request["messages"]) for request in provider.requests] == [1, 3, 5]
    assert_exact(shop.child("gil"), provider.cost(**RATES))


async def test_a_deep_agent_ends_cleanly_when_its_sub_agent_is_refused(client, provider, shop):
    shop.child("lee").credit(0.3)
    task = ToolCall("task", {"description": "List the files.", "subagent_type": "general-purpose"})
    provider.script(Reply(tool_calls=[task], **TOKENS))
    provider.reply = Reply(tool_calls=[ToolCall("ls", {"path": "/"})], **TOKENS)

    state = await ask(client, "lee", "deep")

    assert [message["type"] for message in state["messages"]] == ["human", "ai", "tool", "ai"]
    assert last_text(state) == NO_CREDIT
    assert len(provider.bill) == 3
    assert_exact(shop.child("lee"), provider.cost(**RATES))


@pytest.mark.parametrize("kind", ["sqlite", "postgres", "redis"])
async def test_a_stream_with_paid_tools_counts_in_a_store_opened_on_the_loop(
    client, provider, acme, kind, request
):
    config = as_user("hal")
    if kind != "sqlite":
        config["configurable"]["spend_store"] = store = request.getfixturevalue(f"{kind}_url")
        acme = CostTracker(name="acme", store=store)
        request.addfinalizer(acme.close)
    tools = [ToolCall("search"), ToolCall("look_up"), ToolCall("consult")]
    provider.script(Reply(tool_calls=tools, **TOKENS))

    parts = client.runs.stream(
        None,
        "daily",
        input={"messages": ["Why?"]},
        config=config,
        stream_mode="messages-tuple",
    )
    events = [part async for part in parts]

    assert [part.data for part in events if part.event == "error"] == []
    messages = [part.data[0] for part in events if part.event == "messages"]
    assert "".join(m["content"] for m in messages if m["type"] == "AIMessageChunk") == ANSWER
    assert [sent.stream for sent in provider.requests] == [True, False, False, True]
    assert provider.cost(**RATES, embedding=1e-5) == 0.31
    assert_exact(acme.child("hal"), 0.34)  # The tools charge 0.03.


async def test_a_summary_counts_in_its_users_budget(client, provider, acme):
    state = await ask(client, "ida", "daily", messages=LONG_HISTORY)

    assert last_text(state) == ANSWER
    assert [call.model for call in provider.bill] == ["summariser", "gpt-4o"]
    assert_exact(acme.child("ida"), provider.cost(**RATES))


async def test_a_refused_summary_ends_the_run_with_the_history_whole(client, provider, acme):
    acme.child("jo").override_cap(0)
    state = await ask(client, "jo", "daily", messages=LONG_HISTORY)

    texts = [message["content"] for message in state["messages"]]
    assert texts == [*(text for _, text in LONG_HISTORY), "That is all for today."]
    assert state["messages"][-1]["response_metadata"]["budget_exceeded"]["budget"] == "jo"
    assert provider.requests == []


async def test_a_cancelled_run_is_charged_an_estimate_and_holds_nothing(client, provider, shop):
    kim = shop.child("kim")
    kim.credit(5)
    provider.reply = Reply(**TOKENS)
    thread = (await client.threads.create())["thread_id"]

    with provider.hold(after_chunks=5):
        run = await client.runs.create(
            thread,
            "prepaid",
            input={"messages": ["Why?"]},
            config=as_user("kim"),
            stream_mode="messages-tuple",
        )
        await asyncio.to_thread(provider.wait_for_held, 1)
        assert kim.reserved > 0
        await client.runs.cancel(thread, run["run_id"], wait=True)
        wait_until(lambda: kim.reserved == 0)

    assert 0 < kim.total_cost == kim.estimated_part
