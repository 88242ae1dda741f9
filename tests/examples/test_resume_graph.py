import subprocess
import sys

import pytest

from executionkit_integrations import CostTracker
from tests.loopback import Reply


@pytest.mark.matrix
def test_a_new_process_resumes_the_graph_in_the_same_budget(provider, tmp_path, pytestconfig):
    def run(max_cost):
        command = [sys.executable, pytestconfig.rootpath / "examples/resume_graph.py"]
        command += ["--base-url", provider.openai_url, "--model", "gpt-4o", "--max-cost", max_cost]
        command += ["--input-rate", "1e-5", "--output-rate", "1e-3"]
        return subprocess.check_output(command, cwd=tmp_path, text=True)

    provider.reply = Reply(input_tokens=1000, output_tokens=90)  # 0.1 for each call.
    assert "Stopped at the cap" in run("0.15")
    assert len(provider.requests) == 2

    output = run("0.45")
    assert "Finished, with 5 sections" in output
    assert "spent 0.50 of 0.45" in output
    prompts = {request["messages"][0]["content"] for request in provider.requests}
    assert len(prompts) == len(provider.requests) == 5
    tracker = CostTracker(name="essay-1", store=f"sqlite:///{tmp_path / 'spend.db'}")
    assert tracker.total_cost == float(provider.cost(input=1e-5, output=1e-3)) == 0.5
