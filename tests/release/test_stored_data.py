"""What one version stored, the other reads the same."""

from tests.loopback import Reply
from tests.release import programs

REPLY = Reply(input_tokens=1000, output_tokens=90, cache_read_tokens=200, reasoning_tokens=30)
FLAGS = [
    (),
    ("--all",),
    ("--format", "csv"),
    ("--format", "json"),
    ("--format", "table", "--budget", "acme", "ann"),
    ("--since", "2000-01-01", "--until", "2999-01-01"),
    ("--by", "model", "step"),
    ("--by", "budget,day", "--since", "2000-01-01", "--format", "csv"),
    ("--by", "step", "--by", "budget", "--budget", "acme", "--format", "json"),
]


def test_reports_are_the_same(workers, store, provider):
    writer, reader = workers
    provider.reply = REPLY
    writer.run(programs.write_history, store, provider.url)
    expected = writer.run(programs.reports, store)
    assert reader.run(programs.reports, store) == expected
    total, days, _ = expected[(), "day", "2000-01-01"]
    assert (float(total), len(days)) == (4.450000000005, 4)


def test_the_command_line_takes_the_same_flags_and_prints_the_same(
    released, current, store, provider
):
    provider.reply = REPLY
    released.run(programs.write_history, store, provider.url)
    for flags in FLAGS:
        expected = released.run(programs.command_line, "report", store, *flags)
        assert expected[0] == 0
        assert current.run(programs.command_line, "report", store, *flags) == expected, flags


def test_the_command_line_fails_with_the_same_statuses(released, current, store):
    released.run(programs.charge, store, (), 1)
    for flags, status in [(("--by", "colour"), 2), (("--budget", "nobody"), 1)]:
        for worker in (released, current):
            assert worker.run(programs.command_line, "report", store, *flags) == (status, "")
