"""The examples with no arguments: on the scripted model, with no client, key or network."""

import re
import socket
import subprocess
import sys
from decimal import Decimal
from pathlib import Path

import pytest

from .programs import EXAMPLES, endpoint, run_example


@pytest.fixture(autouse=True)
def _offline(monkeypatch):
    def refuse(*arguments):
        pytest.fail("An offline example used the network.")

    monkeypatch.setattr(socket.socket, "connect", refuse)
    monkeypatch.setattr(socket, "getaddrinfo", refuse)
    monkeypatch.delenv("OPENAI_API_KEY", raising=False)
    monkeypatch.setitem(sys.modules, "langchain_openai", None)
    monkeypatch.setitem(sys.modules, "llama_index.llms.openai_like", None)


def test_every_example_has_a_test_and_a_row_in_the_table():
    tests = "".join(path.read_text() for path in Path(__file__).parent.glob("test_*.py"))
    table = (EXAMPLES / "README.md").read_text()
    examples = {path.name for path in EXAMPLES.glob("[!_]*.py")}

    assert set(re.findall(r"^\| \[(\w+\.py)\]", table, re.MULTILINE)) == examples
    for program in EXAMPLES.glob("*/*.py"):
        assert program.name in table
    # A server is started by the name of its app.
    assert [e for e in examples if not re.search(rf'["/]{e[:-3]}(\.py|:app)"', tests)] == []


@pytest.mark.matrix
def test_the_quickstart_prints_cleanly_in_a_process_of_its_own(tmp_path):
    command = [sys.executable, EXAMPLES / "quickstart.py"]
    run = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False)

    assert (run.returncode, run.stderr) == (0, "")
    assert run.stdout.startswith("This is a scripted model")
    answers = re.findall(r"The (\S+) agent spent (\S+) of 0.1: I am a scripted model", run.stdout)
    assert [name for name, _ in answers] == ["langchain", "llama-index"]
    assert all(0.07 < float(spent) <= 0.1 for _, spent in answers)
    assert list(tmp_path.iterdir()) == []


def test_the_fan_out_uses_the_whole_budget():
    run = run_example("parallel_fan_out.py")

    assert run.tracker.total_cost == 0.021
    assert "14 answered, 50 refused" in run.stdout
    assert run.stderr == ""


def test_the_paused_agent_resumes_and_answers():
    run = run_example("pause_and_resume.py")

    assert re.search(r"Paused: .*\nResuming .*0\.04.*\nAnswer: I am a scripted model", run.stdout)
    assert run.tracker.usage.llm_calls == 7  # Six checks and the answer.
    assert run.stderr == ""


def test_the_cheaper_model_finishes_the_job_under_the_cap():
    run = run_example("cheaper_model.py")

    rows = run.tracker.report().to_dicts()
    assert [(row["model"], row["calls"], row["cost"]) for row in rows] == [
        ("scripted-model", 5, Decimal("0.0075")),
        ("scripted-mini", 7, Decimal("0.00105")),
    ]
    assert run.stderr == ""


def test_the_bar_ends_full_and_is_all_that_standard_error_shows():
    run = run_example("progress_bar.py")

    frames = run.stderr.strip().split("\r")
    assert all(frame.startswith("budget: ") for frame in frames)
    assert re.match(r"budget: 100%\|.*\| 0\.1 of 0\.1 ", frames[-1])
    assert "67 answered, 33 refused" in run.stdout


def test_the_metrics_are_printed():
    run = run_example("opentelemetry_metrics.py")

    assert re.findall(r'"sum": (\d+)', run.stdout) == ["900", "120"]
    assert run.stderr == ""


@pytest.mark.parametrize(
    ("name", "arguments", "message"),
    [
        ("quickstart.py", ["--base-url", "URL"], "needs --model, --input-rate, --output-rate"),
        ("quickstart.py", ["--model", "gpt-4o"], "--model also needs --base-url"),
        ("quickstart.py", ["--input-rate", "-1"], "argument --input-rate: '-1' is not"),
        ("quickstart.py", ["--max-cost", "nan"], "argument --max-cost: 'nan' is not"),
        ("cheaper_model.py", endpoint("URL"), "needs --cheap-model, --cheap-input-rate"),
    ],
)
def test_a_bad_option_is_named(monkeypatch, name, arguments, message):
    monkeypatch.setattr("argparse.ArgumentParser.error", lambda _, text: sys.exit(text))
    with pytest.raises(SystemExit, match=message):
        run_example(name, *arguments)
