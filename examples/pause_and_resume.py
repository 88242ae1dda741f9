"""An agent that pauses at its cap, and resumes where it stopped once the cap is raised."""

from _langchain_model import chat_model
from _options import amount, make_parser, parse_options
from langchain.agents import create_agent
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.types import Command

from executionkit_integrations import CostTracker
from executionkit_integrations.langchain import BudgetMiddleware, LangChainCostHandler

states = iter(["Still running. Check again."] * 5)


def check_build() -> str:
    """Say whether the build is done."""
    return next(states, "Done.")


parser = make_parser(__doc__, max_cost=0.01)
parser.add_argument("--extra-cost", type=amount, default=0.03, help="added to the cap to resume")
options = parse_options(parser)
tracker = CostTracker(name="build-agent", max_cost=options.max_cost)
handler = LangChainCostHandler(tracker, rates=options.rates)
agent = create_agent(
    chat_model(options),
    tools=[check_build],
    middleware=[BudgetMiddleware(handler, on_limit="interrupt")],
    checkpointer=InMemorySaver(),
)
config = {"configurable": {"thread_id": "build-1"}}

result = agent.invoke({"messages": ["Call check_build until the build is done."]}, config)

if "__interrupt__" in result:
    print("Paused:", result["__interrupt__"][0].value["reason"])
    # A real application would ask a person here.
    tracker.max_cost += options.extra_cost
    print(f"Resuming with max_cost={tracker.max_cost:g}.")
    result = agent.invoke(Command(resume=True), config)

if "__interrupt__" in result:
    print("Paused again, at the new cap.")
else:
    print("Answer:", result["messages"][-1].text)
print(tracker)
