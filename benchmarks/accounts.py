"""How long `reconcile`, `reprice` and the reports hold up a live call, in a full store.

    python -m benchmarks.accounts [CALLS]

The store has CALLS calls, by a tenth as many users over 30 days, and the first day's have a wrong
rate. The export has a row for each call. While each command runs in a process of its own, this one
makes a charge every 50 ms, and notes the longest.
"""

import re
import sqlite3
import subprocess
import sys
import tempfile
import time
from contextlib import closing
from pathlib import Path

import psycopg

from benchmarks.markdown import table
from executionkit_integrations import CallUsage, CostTracker
from executionkit_integrations._books.books import Books
from executionkit_integrations._values.periods import slot_of
from executionkit_integrations._values.usage import Reply, Tally
from executionkit_integrations.stores._open import open_store
from executionkit_integrations.stores._types import SETTLED, Charge, Details, Entry
from tests.postgres_server import PostgresServer

DAY = 86400
COPIES = 100
RENAMED = "replace(replace({}, 'call-', copy || 'call-'), 'user-', copy || 'user-')"
RATES = 'unit = "per_million"\n[models."gpt-4o"]\ninput = 1\noutput = 0\n'
# Each command, with the exit status that it must have.
COMMANDS = [
    ("reconcile cost.csv", 3),
    ("reprice --rates rates.toml --yes", 0),
    ("report --by call --since 2020-01-01", 0),
    ("report --by label:feature --since 2020-01-01", 0),
    ("report --format html", 0),
]


def measure(store, url, folder, count):
    calls = _calls(count // COPIES)
    with closing(open_store(url, timeout=60)) as opened:
        Books(opened).rewrite([_entry(number, *call) for number, call in enumerate(calls)])
    _copy_calls(url)
    (folder / "rates.toml").write_text(RATES)
    with (folder / "cost.csv").open("w") as export:
        print("start_time,amount_value,line_item", file=export)
        for moment, model, tokens in calls:
            export.write(f'{moment},{tokens / 1e6:.6f},"{model}, input"\n' * COPIES)

    tracker = CostTracker(name="acme", max_cost=1e6, per="month", store=url)
    live = tracker.child("live")
    live.charge(0.01)
    for command, status in COMMANDS:
        yield store, f"`{command}`", *_beside_live_calls(command, status, url, folder, live)
    tracker.close()


def _calls(count):
    """Each has its time, its model and its input tokens."""
    first_day = (int(time.time()) // DAY - 30) * DAY
    return [
        (first_day + n * 30 * DAY // count, "gpt-4o" if n < count // 30 else "o3", 1000 + n % 9973)
        for n in range(count)
    ]


def _copy_calls(url):
    """Multiplies the calls and their users, far faster than writing each would."""
    is_sqlite = url.startswith("sqlite")
    prefix = "" if is_sqlite else "executionkit_"
    copies = " UNION ALL ".join(f"SELECT '{number}' AS copy" for number in range(1, COPIES))
    figures = ["cost_high", "cost_low", "input_tokens", "output_tokens", "llm_calls", "calls"]
    database = sqlite3.connect(url[len("sqlite:///") :]) if is_sqlite else psycopg.connect(url)
    with closing(database):
        for name in ("entries", "shares", "totals", "spending"):
            described = database.execute(f"SELECT * FROM {prefix}{name} LIMIT 0").description
            columns = [column[0] for column in described if column[0] != "position"]
            values = [RENAMED.format(c) if c in ("id", "budget", "record") else c for c in columns]
            is_counter = name in ("totals", "spending")
            database.execute(
                f"INSERT INTO {prefix}{name} ({', '.join(columns)}) SELECT {', '.join(values)} "
                f"FROM ({copies}) AS copies CROSS JOIN {prefix}{name}"
                + " WHERE budget != 'acme'"
                * is_counter
            )
            if is_counter:
                products = ", ".join(f"{figure} = {figure} * {COPIES}" for figure in figures)
                database.execute(f"UPDATE {prefix}{name} SET {products} WHERE budget = 'acme'")
        if not is_sqlite:
            database.execute("ANALYZE")
        database.commit()


def _entry(number, moment, model, tokens):
    user = f"acme/user-{number // 10}"
    cost = tokens * (10**6 if model == "o3" else 10**7)
    tally = Tally(cost, input_tokens=tokens, output_tokens=100, llm_calls=1, calls=1)
    details = Details("call", f"call-{number:09}", moment, user, model, model)
    details.labels = {"feature": f"feature-{number % 7}"}
    details.replies = [Reply(CallUsage(tokens, 100), model)]
    until = moment + 45 * DAY
    charge = Charge(model, "answer", {"acme": tally, user: tally}, False, until, until, details)
    slot = slot_of(time.strftime("%Y-%m-%d", time.gmtime(moment)), moment // 3600 * 3600)
    return Entry(details.id, "acme", slot, {}, SETTLED, charge)


def _beside_live_calls(command, status, url, folder, live):
    name, *arguments = command.split()
    arguments = [folder / each if (folder / each).exists() else each for each in arguments]
    program = [sys.executable, "-m", "executionkit_integrations", name, url, *arguments]
    with (folder / "output").open("w") as output:
        process = subprocess.Popen(program, stdout=output)
    longest, peak_kb, began = 0.0, 0, time.monotonic()
    while process.poll() is None:
        before = time.monotonic()
        live.charge(0.01)
        longest = max(longest, time.monotonic() - before)
        peak_kb = max(peak_kb, _peak_kb(process.pid))
        time.sleep(0.05)
    assert process.returncode == status, (folder / "output").read_text()
    seconds = time.monotonic() - began
    return f"{seconds:.1f} s", f"{peak_kb / 1024:.0f} MB", f"{longest * 1000:.0f} ms"


def _peak_kb(pid):
    """0 once it has ended. `ru_maxrss` will not do, as a child's starts at its parent's."""
    peak = re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())
    return int(peak[1]) if peak else 0


def main(count=1_000_000):
    rows = []
    with tempfile.TemporaryDirectory() as name, PostgresServer() as postgres:
        urls = {
            "SQLite": f"sqlite:///{name}/spend.db",
            "Postgres": postgres.url_of(postgres.create_database()),
        }
        for store, url in urls.items():
            for row in measure(store, url, Path(name), count):
                print(*row, file=sys.stderr)
                rows.append(row)
    print(table(["Store", "Command", "Time", "Memory", "Longest live call"], rows))


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
