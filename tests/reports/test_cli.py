import csv
import io
import json
import os
import subprocess
import sys
from datetime import timedelta, timezone
from pathlib import Path

import pytest

from executionkit_integrations import CostTracker
from tests.redis_server import RedisServer
from tests.reports.calls import running_call
from tests.reports.command_line import main

ROOT = Path(__file__).parents[2]


@pytest.fixture
def report(capsys):
    def run(*arguments):
        assert main(["report", *arguments]) == 0
        out, err = capsys.readouterr()
        assert err == ""
        return out

    return run


def run_module(*arguments, stdout=subprocess.PIPE, **environment):
    command = [sys.executable, "-m", "executionkit_integrations", "report", *arguments]
    options = {"cwd": ROOT, "env": os.environ | environment, "stderr": subprocess.PIPE}
    return subprocess.run(command, stdout=stdout, timeout=60, **options)


def test_the_default_is_the_tree_with_each_budgets_own_period(
    shared_url, make_company, report, provider
):
    CostTracker(name="lab", store=shared_url).child("idle").max_cost = 0
    with running_call(provider, make_company(shared_url)):
        lines = report(shared_url).splitlines()
    assert lines == [
        "budget   spent    cap  period      used                    projected  calls  reserved",
        "─────────────────────────────────────────────────────────────────────────────────────",
        "acme      1.30  10.00  this month   13%  ██░░░░░░░░░░░░░░       3.52      4      0.10",
        "  alice   0.20   0.80  today        25%  ████░░░░░░░░░░░░       0.46      1",
        "  bob     0.20         all time                                           1",
        "lab       0.00         all time                                           0",
        "  idle    0.00   0.00  all time    100%  ████████████████                 0",
    ]


def test_with_dates_the_tree_shows_shares_in_place_of_caps(sqlite_url, make_company, report):
    make_company(sqlite_url)
    lines = report(sqlite_url, "--since", "2031-02-01", "--until", "2031-03-31").splitlines()
    assert lines[0] == "2031-02-01 to 2031-03-31"
    assert [line.split()[:3] for line in lines[3:]] == [
        ["acme", "2.00", "100%"],
        ["alice", "1.30", "65%"],
        ["bob", "0.20", "10%"],
    ]


@pytest.mark.parametrize("by", ["--by day model", "--by day,model", "--by day --by model"])
def test_by_gives_the_trackers_own_report(sqlite_url, make_company, report, by):
    expected = make_company(sqlite_url).report(["day", "model"])
    assert report(sqlite_url, *by.split()) == f"{expected}\n"
    assert report(sqlite_url, *by.split(), "--format", "csv") == expected.to_csv()
    assert report(sqlite_url, *by.split(), "--format", "json") == f"{expected.to_json()}\n"


def test_by_sums_the_top_budgets_or_reads_one_budget(shared_url, make_company, report):
    make_company(shared_url)
    CostTracker(name="a/b", store=shared_url).charge(2, step="search")

    def steps(*options):
        rows = json.loads(report(shared_url, "--by", "step", "--format", "json", *options))
        return [(row["step"], row["cost"]) for row in rows]

    assert steps() == [("search", "2.5"), ("plan", "0.6"), ("act", "0.2")]
    assert steps("--budget", "acme", "alice") == [("plan", "0.2")]
    assert steps("--budget", "a/b") == [("search", "2")]


def test_the_tree_exports(sqlite_url, make_company, report):
    make_company(sqlite_url)
    rows = json.loads(report(sqlite_url, "--format", "json"))
    assert [(row["budget"], row["per"], row["max_cost"], row["cost"]) for row in rows] == [
        ("acme", "month", "10", "1.3"),
        ("acme/alice", "day", "0.8", "0.2"),
        ("acme/bob", None, None, "0.2"),
    ]
    as_text = [{k: "" if v is None else str(v) for k, v in row.items()} for row in rows]
    assert list(csv.DictReader(io.StringIO(report(sqlite_url, "--format", "csv")))) == as_text


@pytest.mark.parametrize("zone", ["Pacific/Kiritimati", timezone(timedelta(hours=14))])
def test_periods_turn_in_the_budgets_time_zone(sqlite_url, report, zone):
    CostTracker(per="day", timezone=zone, store=sqlite_url).charge(1)
    assert report(sqlite_url).splitlines()[2].split()[:3] == ["default", "1.00", "today"]


def test_a_time_zone_that_is_not_known_here_is_warned_about(sqlite_url, capsys):
    CostTracker(per="day", timezone=timezone(timedelta(0), "Office"), store=sqlite_url).charge(1)
    assert main(["report", sqlite_url]) == 0
    assert "warning: The time zone 'Office' is not known here" in capsys.readouterr().err


def test_many_children_are_shortened_to_the_dearest(shared_url, report):
    company = CostTracker(name="acme", store=shared_url)
    for number in range(1, 601):
        company.child(f"user{number}").charge(number)
    lines = report(shared_url).splitlines()
    assert lines[3].split()[:2] == ["user600", "600.00"]
    assert lines[-2].split() == ["(580", "more)", "168,490.00", "580"]
    assert lines[-1] == "Add --all to list every budget."
    assert report(shared_url, "--all").count("user") == 600
    assert report(shared_url, "--by", "budget", "--all").count("user") == 600


def tree_rows(report, *arguments):
    rows = json.loads(report(*arguments, "--format", "json"))
    return [(row["budget"], row["cost"]) for row in rows]


@pytest.mark.parametrize("days", [(), ("--since", "2031-03-01")])
def test_depth_and_top_cut_the_tree(shared_url, make_teams, report, days):
    make_teams(shared_url)
    assert tree_rows(report, shared_url, *days, "--depth", "0") == [("acme", "15")]
    assert tree_rows(report, shared_url, *days, "--depth", "1", "--budget", "acme", "blue") == [
        ("acme/blue", "5"),
        ("acme/blue/cy", "5"),
    ]
    assert tree_rows(report, shared_url, *days, "--top", "1") == [
        ("acme", "15"),
        ("acme/red", "7"),
        ("acme/red/bob", "4"),
        ("acme/red/(1 more)", "2"),
        ("acme/(1 more)", "5"),
    ]
    last = report(shared_url, *days, "--depth", "1", "--top", "1").splitlines()[-1]
    assert last.split()[:3] == ["(1", "more)", "5.00"]


def test_depth_and_top_give_the_trackers_own_report(sqlite_url, make_teams, report):
    expected = make_teams(sqlite_url).report("budget", depth=1, top=1)
    assert report(sqlite_url, "--by", "budget", "--depth", "1", "--top", "1") == f"{expected}\n"


def test_the_tree_shows_the_cap_in_force(shared_url, make_company, report):
    company = make_company(shared_url)
    company.child("alice", max_cost=0.8, per="day").credit(1.2)
    company.override_cap(20)
    company.credit(6)
    company.child("bob").override_cap(0)
    lines = report(shared_url).splitlines()
    assert [line[:58] for line in lines] == [
        "budget   spent    cap  override  credits  period      used",
        "──────────────────────────────────────────────────────────",
        "acme      1.30  26.00     20.00     6.00  this month    5%",
        "  alice   0.20   2.00               1.20  today        10%",
        "  bob     0.20   0.00      0.00           all time    100%",
    ]
    for days in [(), ("--since", "2031-03-01")]:
        rows = json.loads(report(shared_url, "--format", "json", *days))
        assert [row["max_cost"] for row in rows] == ["26", "2", "0"]


def test_reading_changes_nothing(tmp_path, sqlite_url, redis_url, shared_redis, report):
    def snapshot():
        files = {path: (path.read_bytes(), path.stat().st_mtime_ns) for path in tmp_path.iterdir()}
        with shared_redis.client() as client:
            return files, client.info()["rdb_changes_since_last_save"]

    for url in (sqlite_url, redis_url):
        tracker = CostTracker(store=url)
        tracker.charge(1)
        tracker.close()
    before = snapshot()
    for store in (sqlite_url, str(tmp_path / "spend.db"), redis_url):
        assert "1.00" in report(store)
        assert "1.00" in report(store, "--by", "budget")
    assert snapshot() == before


def test_a_report_needs_no_right_to_write_to_postgres(postgres_url, make_company, report):
    make_company(postgres_url)
    read_only = f"{postgres_url}?options=-cdefault_transaction_read_only%3Don"
    assert "1.30" in report(read_only)
    assert "1.30" in report(read_only, "--by", "budget", "--top", "1")


@pytest.mark.parametrize("command", ["report", "cap 5", "credit 5", "forget --yes"])
def test_no_command_makes_tables_in_postgres(postgres_url, capsys, command):
    import psycopg

    name, *arguments = command.split()
    assert main([name, postgres_url, *arguments, "--budget", "acme"]) == 1
    assert len(capsys.readouterr().err.splitlines()) == 1
    with psycopg.connect(postgres_url) as db:
        assert db.execute("SELECT relname FROM pg_stat_user_tables").fetchall() == []


def test_a_new_store_may_be_a_files_path(run):
    run("cap", "new.db", "1", "--budget", "lab", "--new")
    assert CostTracker(name="lab", store="sqlite:///new.db").remaining == 1


def test_a_budget_may_be_named_as_a_report_prints_it(sqlite_url, run):
    def spent(path):
        rows = run("report", sqlite_url, "--budget", path, "--format", "json")
        return json.loads(rows)[0]["cost"]

    company = CostTracker(name="acme", store=sqlite_url)
    company.child("ann").charge(1)
    company.child("a/b").charge(2)
    assert (spent("acme/ann"), spent('acme/"a/b"')) == ("1", "2")
    CostTracker(name="acme/ann", store=sqlite_url).charge(4)
    assert (spent("acme/ann"), spent('"acme/ann"'), spent('"acme"/ann')) == ("4", "4", "1")


def test_an_empty_store_says_so(redis_url, report):
    assert report(redis_url) == "The store holds no budgets.\n"
    assert json.loads(report(redis_url, "--by", "day", "--format", "json")) == []


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        ([], 2, "required"),
        (["report"], 2, "required: STORE"),
        (["redis://:secret@127.0.0.1"], 2, "invalid choice"),
        (["report", "spend.db", "redis://:secret@127.0.0.1"], 2, "unrecognized arguments"),
        (["report", "spend.db", "--by", "user"], 2, "by must be 'model'"),
        (["report", "spend.db", "--since", "May"], 2, "since must be a date written as"),
        (["report", "spend.db", "--format", "xml"], 2, "invalid choice: 'xml'"),
        (["report", "spend.db", "--budget", "a\n\x1b"], 1, r"has no budget a\n\x1b."),
        (["report", "sqlite:///absent.db"], 1, "does not exist"),
        (["report", "absent.db"], 1, "absent.db' does not exist. Check the path"),
        (["report", "."], 1, "is a directory"),
        (["cap", "127.0.0.1:6379", "5", "--budget", "a", "--new"], 1, "neither a file nor a URL"),
        (["report", ":secret@127.0.0.1:6379"], 1, "neither a file nor a URL"),
        (["report", "notes.txt"], 1, "the file is not a budget store"),
        (["report", "mysql://:secret@127.0.0.1"], 1, "unknown scheme 'mysql'"),
        (["report", "spend.db", "--top", "0"], 2, "top must be at least 1"),
        (["report", "spend.db", "--top", "all"], 2, "invalid int value"),
        (["report", "spend.db", "--depth", "-1"], 2, "depth must be at least 0"),
        (["report", "spend.db", "--depth", "1", "--by", "day"], 2, "by must include 'budget'"),
        (["cap", "spend.db", "5"], 2, "required: --budget"),
        (["cap", "spend.db", "-5", "--budget", "default"], 2, "finite and not negative"),
        (["cap", "spend.db", "inf", "--budget", "default"], 2, "finite and not negative"),
        (["cap", "spend.db", "5", "--budget", "default", ""], 2, "name must have 1 to 256"),
        (["cap", "spend.db", "5", "--budget", *["default"] * 17], 2, "nest at most 16"),
        (["cap", "spend.db", "redis://:secret@127.0.0.1", "--budget", "default"], 2, "AMOUNT must"),
        (["cap", "sqlite:///absent.db", "5", "--budget", "default"], 1, "does not exist"),
        (["cap", "notes.txt", "5", "--budget", "default"], 1, "the file is not a budget store"),
        (["credit", "spend.db", "$5", "--budget", "default"], 2, "no currency sign"),
        (["credit", "spend.db", "none", "--budget", "default"], 2, "AMOUNT must be a plain"),
        (["credit", "spend.db", "5", "--budget", "default", "--id", ""], 2, "--id must have"),
        (["credit", "sqlite:///absent.db", "5", "--budget", "default"], 1, "does not exist"),
        (["forget", "sqlite:///absent.db", "--budget", "default", "--yes"], 1, "does not exist"),
        (["forget", "spend.db", "--budget", "default", "ann"], 1, "has no budget default/ann"),
    ],
)
def test_an_error_is_one_line(tmp_path, monkeypatch, capsys, arguments, status, message):
    monkeypatch.chdir(tmp_path)
    CostTracker(store="sqlite:///spend.db").charge(1)
    Path("notes.txt").write_text("Not a database at all.")
    code = main(arguments)
    out, err = capsys.readouterr()
    [line] = err.splitlines()
    assert (code, out) == (status, "")
    assert line.startswith("executionkit-cost: error: ")
    assert message in line
    assert "secret" not in line
    assert not Path("absent.db").exists()


def test_a_wrong_password_is_one_line_without_it(tmp_path):
    with RedisServer(tmp_path, "--requirepass", "right") as server:
        result = run_module(server.url.replace("//", "//:secret@"))
    [line] = result.stderr.decode().splitlines()
    assert result.returncode == 1
    assert "secret" not in line


@pytest.mark.parametrize("kind", ["table", "csv", "json"])
def test_an_ascii_terminal_gets_escapes(sqlite_url, kind):
    CostTracker(name="検\x1b", max_cost=2, store=sqlite_url).charge(1)
    result = run_module(sqlite_url, "--format", kind, PYTHONIOENCODING="ascii")
    assert (result.returncode, result.stderr) == (0, b"")
    assert rb"\u691c" in result.stdout
    assert b"\x1b" not in result.stdout


def test_a_closed_pipe_ends_it_quietly(sqlite_url):
    CostTracker(store=sqlite_url).charge(1)
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer, "wb") as pipe:
        result = run_module(sqlite_url, stdout=pipe)
    assert (result.returncode, result.stderr) == (0, b"")


def test_output_that_cannot_be_written_is_an_error(sqlite_url):
    CostTracker(store=sqlite_url).charge(1)
    with open(os.devnull, "rb") as read_only:
        result = run_module(sqlite_url, stdout=read_only)
    [line] = result.stderr.decode().splitlines()
    assert result.returncode == 1
    assert "The report could not be written" in line
