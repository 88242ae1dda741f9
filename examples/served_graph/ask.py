"""Ask the served agent a question, as one of its users."""

import argparse

from langgraph_sdk import get_sync_client

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("user")
parser.add_argument("question")
parser.add_argument("--url", default="http://127.0.0.1:2024", help="default: %(default)s")
options = parser.parse_args()

with get_sync_client(url=options.url) as client:
    state = client.runs.wait(
        None,
        "prepaid",
        input={"messages": [options.question]},
        config={"configurable": {"user_id": options.user}},
    )
print(state["messages"][-1]["content"])
