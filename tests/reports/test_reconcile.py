"""`reconcile` compares the store with a provider's export."""

from decimal import Decimal
from pathlib import Path

import pytest

from executionkit_integrations import BudgetExceededError, CostTracker, CostWarning, Rates
from executionkit_integrations.langchain import LangChainCostHandler
from tests.loopback import Reply, langchain_models
from tests.reports import files
from tests.reports.calls import handler_for, spend

DAY = "2031-03-12"
SNAPSHOT = "gpt-4o-2024-08-06"


@pytest.fixture
def company(sqlite_url):
    return CostTracker(name="acme", store=sqlite_url)


@pytest.fixture
def reconcile(run, sqlite_url):
    return lambda *arguments, status=0: run("reconcile", sqlite_url, *arguments, status=status)


def test_a_month_is_reconciled_repriced_and_reconciled_again(journal_url, provider, set_clock, run):
    # Auckland's days are not UTC's, and 25 is a mistyped 2.5.
    company = CostTracker(name="acme", per="month", timezone="Pacific/Auckland", store=journal_url)
    ann = company.child("ann", max_cost=7.5, per="month")
    rates = {"gpt-4o": Rates.per_million(input=25, output=10)}
    config = {"callbacks": [LangChainCostHandler(ann, rates=rates)]}
    model = langchain_models.openai_chat(provider, model="gpt-4o", max_tokens=100)
    provider.reply = Reply(model=SNAPSHOT, input_tokens=10_000, output_tokens=100)
    usage, cost = [], []
    for day in (f"2031-03-{number:02}" for number in range(1, 31)):
        set_clock(f"{day}T20:00Z")
        provider.bill.clear()
        if day == "2031-03-30":
            with pytest.raises(BudgetExceededError):  # This call takes her past her cap.
                model.invoke("Hello", config)
        else:
            model.invoke("Hello", config)
        if day == DAY:
            model.invoke("This call has no handler.")
        bill = provider.bill
        usage.append((day, SNAPSHOT, len(bill), bill.input_tokens, bill.output_tokens))
        cost.append((day, f"{SNAPSHOT}, input", bill.cost(input=2.5e-6, output=0), ""))
        cost.append((day, f"{SNAPSHOT}, output", bill.cost(input=0, output=1e-5), ""))
    exports = files.openai_usage(usage), files.openai_cost(cost)

    before = run("reconcile", journal_url, *exports, status=3)
    assert f"{SNAPSHOT} 30 7.530 0.806 +1 +10,000 +100\n" in before
    assert before.count(f"{SNAPSHOT} 0.251 0.026 a wrong rate\n") == 29
    assert "traffic that we did not see, and a wrong rate\n" in before

    right = files.rates_file({"gpt-4o": "input = 2.5, output = 10"})
    assert f"{SNAPSHOT} 30 7.53 0.78\n" in run("reprice", journal_url, "--rates", right, "--yes")

    after = run("reconcile", journal_url, *exports, status=3)
    assert f"{DAY} {SNAPSHOT} 0.026 0.052 +1 +10,000 +100 traffic that we did not see\n" in after
    assert "differ by over 1% in 1 of 30 rows" in after
    assert company.report().total == Decimal("0.78")
    later = files.openai_cost(row for row in cost if row[0] > DAY)
    assert "They agree" in run("reconcile", journal_url, later)
    model.invoke("Ann is no longer blocked.", config)


def test_an_export_may_reach_the_ends_of_the_calendar(company, reconcile):
    company.charge(1)
    rows = [(day, "Claude Haiku 4.5", 1) for day in ("0001-01-01", "9999-12-31")]
    assert "2 of 2 rows" in reconcile(files.anthropic_cost(rows), status=3)


def test_only_what_the_export_covers_is_compared(company, provider, set_clock, reconcile):
    for moment in ("2031-01-05T10:00Z", "2031-03-11T23:59Z", "2031-03-12T00:00Z"):
        set_clock(moment)
        spend(provider, handler_for(company), model="gpt-4o")
    spend(provider, handler_for(company), model="gpt-4o-mini")
    company.charge(5)
    out = reconcile(files.openai_usage([(DAY, SNAPSHOT, 1, 10, 100)]))
    assert "gpt-4o 2031-01-05 to 2031-03-11 0.20 2 outside the export's days\n" in out
    assert f"gpt-4o-mini {DAY} 0.10 1 not in the export\n" in out
    assert "To check your rates, add the cost export" in out


@pytest.mark.parametrize(
    ("calls", "output", "cost", "cause"),
    [
        (1, 100, 0.3, "a wrong rate"),
        (2, 200, 0.2, "traffic that we did not see"),
        (1, 50, 0.05, "other counts for the same calls"),
        (0, 0, 0, "calls that the export lacks"),
    ],
)
def test_a_difference_has_a_cause(company, provider, reconcile, calls, output, cost, cause):
    spend(provider, handler_for(company), model="gpt-4o")
    usage = files.openai_usage([(DAY, SNAPSHOT, calls, 10 * calls, output)])
    costs = files.openai_cost([(DAY, f"{SNAPSHOT}, output", cost, "")])
    assert f" {cause}\n" in reconcile(usage, costs, status=3)


def test_our_estimates_are_a_cause(company, provider, reconcile):
    with pytest.warns(CostWarning):
        spend(provider, handler_for(company), model="gpt-4o", usage="never")
    usage = files.openai_usage([(DAY, SNAPSHOT, 1, 500, 500)])
    assert " our estimates\n" in reconcile(usage, status=3)


def test_a_cost_exports_quantities_explain_it_alone(company, provider, reconcile):
    spend(provider, handler_for(company), model="gpt-4o")
    rows = [
        (DAY, f"{SNAPSHOT}, input", "0E-6176", "10.0"),
        (DAY, f"batch api | {SNAPSHOT} text, output", "0.104", "100.0"),
        (DAY, "file search tool calls", "0.0025", ""),
    ]
    costs = files.openai_cost(rows)
    out = reconcile(costs, status=3)
    assert "gpt-4o 0.1000 0.1040 a wrong rate\n" in out
    assert "(file search tool calls) 0.0000 0.0025 a fee that we do not count\n" in out
    assert "agree to within 5%" in reconcile(costs, "--model", "gpt-*", "--tolerance", "0.05")


def test_an_ungrouped_export_is_compared_by_day(company, provider, reconcile):
    for model in ("gpt-4o", "o3", "claude-haiku-4-5", "gemini-2.5-pro"):
        spend(provider, handler_for(company), model=model)
    costs = files.openai_cost([(DAY, "", "0.2", "")])
    assert "were compared with gemini-2.5-pro, gpt-4o, o3." in reconcile(costs, status=3)
    assert "(all models) 1 0.20 0.20\n" in reconcile(costs, "--model", "gpt-4o", "--model", "o?")


def test_anthropics_names_counts_cents_and_searches(company, provider, reconcile):
    rates = Rates(input=0, output=0.001, cache_read=0, cache_write=0, per_search=0.5)
    config = {"callbacks": [LangChainCostHandler(company, rates=rates)]}
    cached = {"input_tokens": 1000, "cache_read_tokens": 600, "cache_write_5m_tokens": 300}
    for name, reply in {
        "claude-3-5-haiku-20241022": Reply(output_tokens=108, **cached),
        "claude-sonnet-4-5": Reply(input_tokens=10, output_tokens=100, searches=1),
        "us.anthropic.claude-sonnet-4-5-20250929-v1:0": Reply(output_tokens=100),
    }.items():
        provider.script(reply)
        langchain_models.anthropic(provider, model=name, max_tokens=200).invoke("Hello", config)
    usage = files.anthropic_usage(
        [
            (f"{DAY} 10:00", "claude-3-5-haiku-20241022", "100,300,0,600,108"),
            (f"{DAY} 10:00", "claude-sonnet-4-5-20250929", "10,0,0,0,100"),
        ]
    )
    others = [(DAY, "Claude Sonnet 4.5", "0.10"), (DAY, "--", "0.50")]
    haiku = (DAY, "Claude\N{NO-BREAK SPACE}Haiku 3.5", "0.05")
    out = reconcile(usage, files.anthropic_cost([haiku, haiku, *others]))
    assert "claude-3-5-haiku-20241022 1 0.108 0.100\n" in out
    assert "claude-sonnet-4-5 + (web_search) 1 0.600 0.600\n" in out
    assert f"-v1:0 {DAY} 0.10 1 not in the export\n" in out
    assert "the usage export tells" in reconcile(files.anthropic_cost([haiku, *others]), status=3)


@pytest.mark.parametrize(("zone", "status"), [("UTC", 0), ("Asia/Tokyo", 1)])
def test_days_past_the_journal_are_compared_only_in_utc(
    sqlite_url, provider, reconcile, zone, status
):
    company = CostTracker(name="acme", timezone=zone, store=sqlite_url)
    spend(provider, handler_for(company.child("ann")), model="gpt-4o")
    company.child("ann").forget()
    out = reconcile(files.openai_usage([(DAY, SNAPSHOT, 1, 10, 100)]), status=status)
    assert ("the journal no longer gives their UTC days" in out) == bool(status)


HEADER = "usage_date_utc,model,cost_usd"
SEMICOLONS = HEADER.replace(",", ";")


@pytest.mark.parametrize(
    "text",
    [
        f"\ufeffMarch\r\n\r\n{HEADER.upper()}\r\n{DAY}, m ,1.234\r\n,,\r\n2031-03-13,m,1000\r\n",
        f'{HEADER}\n3/12/31 0:00,m,$1.234\n{HEADER}\n3/13/31 0:00,m,"$1,000.00"',
        f"sep=;\n{SEMICOLONS}\n12.03.2031;m;1,234\n13.03.2031;m;1.000,00",
        "cost_usd\tmodel\tusage_date_utc\n1.234E+00\tm\t12/03/2031\n1000\tm\t13/03/2031",
        f"{HEADER}\n47919,m,1.234\n13-Mar-31,m,1000",
    ],
)
def test_a_file_that_a_spreadsheet_saved_gives_the_same(company, reconcile, text):
    company.charge(1)
    clean = files.write("clean.csv", HEADER, f"{DAY},m,1.234", "2031-03-13,m,1000")
    Path("saved.csv").write_bytes(text.encode())
    expected = reconcile(clean, status=3)
    assert "m 2 0.00 1,001.23\n" in expected
    assert reconcile("saved.csv", status=3) == expected


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        ([HEADER, "03/12/2031,m,1"], "line 2: usage_date_utc is '03/12/2031', which is ambiguous"),
        ([SEMICOLONS, f"{DAY};m;1,234"], "is ambiguous: it can mean 1234 or 1.234"),
        ([HEADER, f"{DAY},m,NaN"], "line 2: cost_usd is 'NaN', which is not a number"),
        ([HEADER, f"{DAY},m"], "line 2: cost_usd is '', which is not a number"),
        ([HEADER, f"{DAY},m,1", "Total,,1"], "line 3: usage_date_utc is 'Total'"),
        ([HEADER, f"{DAY},m,1,50"], "line 2 has more cells than the header"),
        ([HEADER, f'{DAY},"m,1', f"{DAY},m,1"], "is not valid CSV"),
        (["usage_date_utc,model"], "looks like Anthropic's, but lacks cost_usd (for cost) or"),
        (["date,amount"], "is not OpenAI's or Anthropic's usage or cost export"),
        ([HEADER], "has no rows"),
        (["start_time,end_time", "1931040000,1931126400"], "Nothing could be compared"),
    ],
)
def test_a_bad_file_gets_a_message_that_names_the_cause(company, reconcile, lines, message):
    company.charge(1)
    assert message in reconcile(files.write("export.csv", *lines), status=1)


def test_files_that_overlap_are_refused_and_others_add_up(company, provider, reconcile):
    spend(provider, handler_for(company), model="gpt-4o")
    first = files.openai_usage([(DAY, SNAPSHOT, 1, 10, 100)])
    second = files.openai_usage([("2031-03-13", SNAPSHOT, 1, 10, 100)], "second.csv")
    assert "in 1 of 2 rows" in reconcile(first, second, status=3)
    assert "could count twice" in reconcile(first, first, status=1)


def test_it_never_writes(company, provider, reconcile):
    spend(provider, handler_for(company), model="gpt-4o")
    company.close()
    usage = files.openai_usage([(DAY, SNAPSHOT, 1, 10, 100)])
    before = {path: path.read_bytes() for path in Path().iterdir()}
    reconcile(usage)
    assert {path: path.read_bytes() for path in Path().iterdir()} == before


def test_on_redis_what_needs_the_journal_names_the_stores_that_have_one(redis_url, run):
    CostTracker(store=redis_url).charge(1)
    for command, *arguments in [
        ("reconcile", files.openai_usage([(DAY, SNAPSHOT, 1, 10, 100)])),
        ("reprice", "--rates", files.rates_file({"m": "input = 1, output = 1"})),
        ("report", "--by", "call"),
        ("report", "--by", "label:feature"),
    ]:
        message = run(command, redis_url, *arguments, status=1)
        assert "SQLite" in message
        assert "Postgres" in message
