"""`reprice` mends the cost of stored calls. The calls here have an output token cost 0.001."""

import io
import sqlite3
from contextlib import closing
from decimal import Decimal

import pytest

from executionkit_integrations import CostTracker, CostWarning, Rates
from executionkit_integrations._books.books import Books
from executionkit_integrations.langchain import LangChainCostHandler, MeteredEmbeddings
from tests.loopback import Reply, langchain_models
from tests.reports.calls import handler_for, running_call, spend
from tests.reports.command_line import main
from tests.reports.files import rates_file

HALF = "input = 0, cache_read = 0, output = 500"


def costs(tracker, by, **options):
    rows = tracker.report(by, since="2031-01-01", **options).to_dicts()
    return {row[by]: str(row["cost"]) for row in rows}


def test_every_total_moves_in_its_own_period_and_a_repeat_changes_nothing(
    journal_url, make_company, run
):
    company = make_company(journal_url)
    command = ("reprice", journal_url, "--rates", rates_file({"big": HALF, "old": HALF}), "--yes")
    out = run(*command)
    for line in ["old 1 0.70 0.35", "big 2 0.60 0.30", "(none) 1 0.50 0.50 charges"]:
        assert f"\n{line}\n" in out
    assert "\nsmall 1 0.20 0.20 not in the file\n" in out
    assert "\ntotal 5 2.00 1.35\nPriced 3 calls again." in out
    assert "No call's price changes." in run(*command)
    assert costs(company, "day") == {"2031-02-28": "0.35", "2031-03-11": "0.2", "2031-03-12": "0.8"}
    assert costs(company, "budget") == {"acme/alice": "0.75", "acme": "0.5", "acme/bob": "0.1"}
    assert company.status().remaining == 9
    assert [str(call.cost) for call in company.calls(since="2031-01-01")][:2] == ["0.35", "0.2"]


def test_it_asks_first_and_keeps_to_the_budget_and_days(sqlite_url, make_company, run, monkeypatch):
    company = make_company(sqlite_url)
    command = ["reprice", sqlite_url, "--rates", rates_file({"*": HALF}), "--since", "2031-03-01"]
    command += ["--until", "2031-03-11", "--budget", "acme", "alice"]
    monkeypatch.setattr("sys.stdin", io.StringIO("no\nyes\n"))
    assert "total 1 0.40 0.20\nPrice 1 call again? [y/N]" in run(*command, status=1)
    assert company.total_cost == 1.3
    run(*command)
    assert company.total_cost == 1.1


def test_a_run_that_is_cut_short_is_finished_by_the_next(
    sqlite_url, make_company, run, monkeypatch
):
    company, rewrite = make_company(sqlite_url), Books.rewrite
    command = ("reprice", sqlite_url, "--rates", rates_file({"*": HALF}), "--yes")

    def rewrite_two(books, entries):
        rewrite(books, entries[:2])
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(Books, "rewrite", rewrite_two)
        run(*command, status=130)
    assert "Priced 2 calls again" in run(*command)
    assert costs(company, "month") == {"2031-02": "0.35", "2031-03": "0.9"}


def test_the_new_price_uses_every_count_and_ends_an_estimate(sqlite_url, provider, run):
    tracker = CostTracker(store=sqlite_url)
    with pytest.warns(CostWarning):
        spend(provider, handler_for(tracker), input_tokens=1000, cache_read_tokens=800, tier="flex")
    keys = "input = 100, cache_read = 10, output = 1000"
    out = run("reprice", sqlite_url, "--rates", rates_file({"m": keys}), "--yes")
    assert "warning: A call to 'm' ran on the 'flex' tier" in out
    keys += ", service_tiers = { flex = 0.5 }"
    run("reprice", sqlite_url, "--rates", rates_file({"m": keys}), "--yes")
    bill = provider.cost(input=5e-5, cache_read=5e-6, output=5e-4)
    assert (tracker.total_cost, tracker.estimated_part) == (bill, 0)


def test_stated_costs_and_models_that_only_a_fallback_would_price_are_left(
    sqlite_url, provider, run
):
    tracker = CostTracker(store=sqlite_url)
    rates = {"*": Rates(input=0, output=0.001, stated_cost=True)}
    usage = {"prompt_tokens": 10, "completion_tokens": 100, "total_tokens": 110, "cost": 0.7}
    spend(provider, LangChainCostHandler(tracker, rates=rates), stated_usage=usage)
    routed = {"m": Rates(input=0, output=0.001), "other": Rates(input=0, output=0.002)}
    provider.reply = Reply(model="other", output_tokens=100)
    model = langchain_models.openai_chat(provider, model="m", max_tokens=100)
    model.invoke("Hello", {"callbacks": [LangChainCostHandler(tracker, rates=routed)]})
    out = run("reprice", sqlite_url, "--rates", rates_file({"m": HALF}), "--yes")
    assert "m 1 0.70 0.70 the provider stated the cost\nother 1 0.20 0.20 not in the file\n" in out
    assert tracker.report().total == Decimal("0.9")


def test_what_was_reset_or_forgotten_stays_so(journal_url, make_company, run):
    company = make_company(journal_url)
    company.child("bob").forget()
    company.child("alice").reset()
    out = run("reprice", journal_url, "--rates", rates_file({"*": HALF}), "--yes")
    assert "big 1 0.20 0.20 the journal no longer reaches them\n" in out
    assert "no longer has all the calls of 2031-03-12." in out
    assert (company.child("alice").total_cost, company.child("bob").total_cost) == (0, 0)
    assert company.total_cost == 1.0


def test_a_budget_that_paid_other_rates_keeps_them(sqlite_url, provider, run):
    company = CostTracker(name="acme", store=sqlite_url)
    resale, own = company.child("resale"), company.child("own")
    spend(provider, handler_for(resale, output_rate=0.003), handler_for(own))
    rates = rates_file({"m": HALF})
    run("reprice", sqlite_url, "--rates", rates, "--yes", "--budget", "acme", "own")
    assert (own.total_cost, resale.total_cost) == (0.05, 0.3)


def test_an_embedding_takes_its_own_rate_and_not_the_catch_all(sqlite_url, provider, run):
    tracker = CostTracker(store=sqlite_url)
    provider.reply = Reply(input_tokens=100)
    model = langchain_models.openai_embeddings(provider, model="embedder")
    MeteredEmbeddings(model, handler_for(tracker, embedding_rate=0.001)).embed_query("Hello")
    run("reprice", sqlite_url, "--rates", rates_file({"*": HALF}), "--yes")
    assert tracker.total_cost == 0.1
    run(
        "reprice", sqlite_url, "--rates", rates_file({"embedder": "input = 5, output = 0"}), "--yes"
    )
    assert tracker.total_cost == 0.0005


def test_a_lapsed_call_is_priced_again_once_it_cannot_settle(sqlite_url, provider, run, set_clock):
    tracker = CostTracker(store=sqlite_url)
    command = ("reprice", sqlite_url, "--rates", rates_file({"m": HALF}), "--yes")
    with running_call(provider, tracker):
        with closing(sqlite3.connect("spend.db")) as database, database:
            database.execute("UPDATE holds SET lease_end = 0")  # As if its worker had died.
        tracker.charge(1)
        assert "m 1 0.10 0.10 may still be running" in run(*command)
        set_clock("2031-03-14T10:30Z")
        assert "m 1 0.10 0.05\n" in run(*command)
        assert (tracker.total_cost, tracker.estimated_part) == (1.05, 0.05)


def test_a_rate_in_the_wrong_unit_is_a_warning_of_one_line(sqlite_url, run):
    CostTracker(store=sqlite_url).charge(1)
    out = run("reprice", sqlite_url, "--rates", rates_file({"m": "input = 2.5e-6, output = 10"}))
    assert "\nexecutionkit-cost: warning: rates.toml, model 'm': input=" in out


def test_a_file_in_another_format_is_shown_toml_line_by_line(sqlite_url, tmp_path, capsys):
    CostTracker(store=sqlite_url).charge(1)
    rates = tmp_path / "rates.json"
    rates.write_text('{"m": {"input": 1, "output": 2}}')
    assert main(["reprice", sqlite_url, "--rates", str(rates)]) == 1
    cause, *form = capsys.readouterr().err.splitlines()
    assert cause.endswith("must be TOML, not JSON, YAML or CSV, in this form:")
    assert form[:3] == ['unit = "per_million"', "", '[models."gpt-4o"]']
