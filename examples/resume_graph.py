"""A checkpointed graph that keeps its budget when a new process resumes it.

The first run stops at the cap. Run it again and it sends nothing, as the money is still spent.
Run it with a higher --max-cost, and it finishes without paying for any section twice.
It keeps checkpoints.db and spend.db in the current directory.
"""

import operator
from typing import Annotated, TypedDict

from _langchain_model import chat_model
from _options import make_parser, parse_options
from langgraph.checkpoint.sqlite import SqliteSaver
from langgraph.graph import END, START, StateGraph

from executionkit_integrations import BudgetExceededError, CostTracker
from executionkit_integrations.langchain import LangChainCostHandler

TOPICS = ["tides", "volcanoes", "glaciers", "deserts", "rainforests"]

parser = make_parser(__doc__, max_cost=0.004)
parser.add_argument("--job", default="essay-1", help="names the checkpoints and their budget")
options = parse_options(parser)
model = chat_model(options)


class Essay(TypedDict):
    sections: Annotated[list[str], operator.add]


def write_section(essay: Essay):
    topic = TOPICS[len(essay["sections"])]
    text = model.invoke(f"Write two sentences about {topic}.").text
    print(f"{topic}: {text}")
    return {"sections": [text]}


def next_step(essay: Essay):
    return "write_section" if len(essay["sections"]) < len(TOPICS) else END


builder = StateGraph(Essay).add_node(write_section).add_edge(START, "write_section")
builder.add_conditional_edges("write_section", next_step)

tracker = CostTracker(name=options.job, max_cost=options.max_cost, store="sqlite:///spend.db")
# "next_call" delivers the reply that reaches the cap, so it gets into the checkpoint.
handler = LangChainCostHandler(tracker, rates=options.rates, stop="next_call")
config = {"configurable": {"thread_id": options.job}, "callbacks": [handler]}

with SqliteSaver.from_conn_string("checkpoints.db") as checkpointer:
    graph = builder.compile(checkpointer)
    is_new = graph.get_state(config).created_at is None
    try:
        # With no input, a graph goes on from its last checkpoint.
        essay = graph.invoke({"sections": []} if is_new else None, config)
        print(f"Finished, with {len(essay['sections'])} sections.")
    except BudgetExceededError:
        print("Stopped at the cap. To go on, run this again with a higher --max-cost.")
print(tracker)
