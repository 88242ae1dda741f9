"""`cap`, `credit` and `forget` change what a running service's trackers enforce."""

import io
from datetime import timedelta, timezone

import pytest

from executionkit_integrations import BudgetExceededError, CostTracker
from tests.reports.calls import handler_for, spend
from tests.reports.command_line import main

ANN = ("--budget", "acme", "ann")
COMMANDS = [("cap", "5"), ("credit", "5"), ("forget", "--yes")]

# For what the command decides by itself, whatever the store.
on_one_store = pytest.mark.parametrize("shared_url", ["sqlite"], indirect=True)


@pytest.fixture
def company(shared_url):
    return CostTracker(name="acme", max_cost=100, per="month", store=shared_url)


@pytest.fixture
def ann(company):
    tracker = company.child("ann", max_cost=2, per="day")
    tracker.charge(0.5)
    return tracker


@pytest.fixture
def run(shared_url, capsys):
    def run_command(command, *arguments, status=0):
        assert main([command, shared_url, *arguments]) == status
        return capsys.readouterr()

    return run_command


def test_cap_overrides_and_prints_the_budget_before_and_after(ann, run):
    out, err = run("cap", "5", *ANN)
    assert out.splitlines() == [
        "Before",
        "budget    spent   cap  period  used                    calls",
        "────────────────────────────────────────────────────────────",
        "acme/ann   0.50  2.00  today    25%  ████░░░░░░░░░░░░      1",
        "After",
        "budget    spent   cap  override  period  used                    calls",
        "──────────────────────────────────────────────────────────────────────",
        "acme/ann   0.50  5.00      5.00  today    10%  ██░░░░░░░░░░░░░░      1",
    ]
    assert (err, ann.remaining, ann.max_cost) == ("", 4.5, 2)


def test_a_cap_of_zero_blocks_until_it_is_lifted(ann, run, provider):
    run("cap", "0", *ANN)
    with pytest.raises(BudgetExceededError):
        spend(provider, handler_for(ann))
    assert provider.requests == []
    run("cap", "none", *ANN)
    spend(provider, handler_for(ann))
    assert ann.remaining == 1.4


def test_a_credit_raises_one_cap_for_its_period(company, ann, run, set_clock):
    out, err = run("credit", "3", *ANN)
    assert out.splitlines()[-1].split()[:4] == ["acme/ann", "0.50", "5.00", "3.00"]
    assert (err, ann.remaining, company.status().max_cost) == ("", 4.5, 100)
    set_clock("2031-03-13T00:00Z")
    assert ann.remaining == 2


@pytest.mark.parametrize("id", ["ticket-7", "é/ %\x00\udcff"])
def test_a_credits_id_counts_once_here_and_in_code(ann, run, id):
    assert run("credit", "3", *ANN, "--id", id).err == ""
    assert "nothing was added" in run("credit", "3", *ANN, "--id", id).err
    ann.credit(3, id=id)
    assert ann.status().max_cost == 5


def test_a_new_child_is_credited_in_its_roots_time_zone(shared_url, run):
    company = CostTracker(name="acme", timezone="Pacific/Kiritimati", store=shared_url)
    company.charge(1)
    err = run("credit", "3", *ANN).err
    assert "had no budget acme/ann until now" in err
    assert "The credit is stored" in err
    assert "No cap is stored" in err
    assert company.child("ann", max_cost=2, per="day").remaining == 5


@on_one_store
def test_no_credit_is_given_in_a_time_zone_that_is_not_known_here(shared_url, run):
    zone = timezone(timedelta(hours=14), "Office")
    company = CostTracker(name="acme", max_cost=2, timezone=zone, store=shared_url)
    company.charge(1)
    assert "'Office' is not known here" in run("credit", "3", "--budget", "acme", status=1).err
    assert company.remaining == 1


@pytest.mark.parametrize(("answer", "options"), [("y\n", ()), ("YES\n", ()), ("", ("--yes",))])
def test_forget_removes_the_budget_and_its_ancestors_keep_their_totals(
    company, ann, run, monkeypatch, answer, options
):
    ann.child("drafts").charge(0.25)
    monkeypatch.setattr("sys.stdin", io.StringIO(answer))
    out, err = run("forget", *ANN, *options)
    spent = [line.split()[1] for line in out.splitlines() if line.startswith("acme/ann")]
    assert spent == ["0.75", "0.00"]
    assert ("Forget acme/ann" in err) == (not options)
    assert "ann" not in run("report").out
    assert (company.total_cost, ann.child("drafts").total_cost) == (0.75, 0)


@pytest.mark.parametrize("answer", ["n\n", "\n", "", "maybe\n"])
@on_one_store
def test_forget_does_nothing_without_a_yes(ann, run, monkeypatch, answer):
    monkeypatch.setattr("sys.stdin", io.StringIO(answer))
    assert "Nothing was forgotten" in run("forget", *ANN, status=1).err
    assert ann.total_cost == 0.5


@pytest.mark.parametrize("command", COMMANDS)
def test_a_root_that_does_not_exist_is_refused(ann, run, command):
    before = run("report").out
    out, err = run(*command, "--budget", "acne", "ann", status=1)
    assert (out, run("report").out) == ("", before)
    assert "has no budget acne" in err


@pytest.mark.parametrize("method", ["charge", "credit", "override_cap"])
@on_one_store
def test_the_refusal_says_how_a_root_comes_to_exist(shared_url, ann, run, method):
    lab = CostTracker(name="lab", max_cost=2, store=shared_url)
    assert "from its first call or charge" in run("cap", "5", "--budget", "lab", status=1).err
    getattr(lab, method)(1)
    run("cap", "5", "--budget", "lab")
    assert lab.status().max_cost >= 5


@pytest.mark.parametrize("command", COMMANDS)
def test_a_store_that_was_never_used_is_refused(run, command):
    out, err = run(*command, *ANN, status=1)
    assert (out, len(err.splitlines())) == ("", 1)


def test_a_first_prepaid_credit_needs_no_code(shared_url, run, provider):
    err = run("credit", "0.25", *ANN, "--id", "order-1", "--new").err
    assert "periods of UTC" in err
    ann = CostTracker(name="acme", store=shared_url).child("ann", max_cost=0)
    spend(provider, handler_for(ann))
    assert ann.remaining == 0.15


def test_a_root_can_be_blocked_before_its_first_call(shared_url, ann, run):
    assert "add --new" in run("cap", "0", "--budget", "lab", status=1).err
    assert run("cap", "0", "--budget", "lab", "--new").err == ""
    assert CostTracker(name="lab", max_cost=2, store=shared_url).remaining == 0


@on_one_store
def test_new_is_harmless_on_a_budget_in_use(ann, run):
    assert run("credit", "3", *ANN, "--new").err == ""
    assert ann.remaining == 4.5
