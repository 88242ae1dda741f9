"""An agent that switches to a cheaper model when less than 30% of its budget remains."""

from _langchain_model import chat_model
from _options import amount, make_parser, parse_options
from langchain.agents import create_agent
from langchain.agents.middleware import wrap_model_call

from executionkit_integrations import BudgetExceededError, CostTracker, Rates
from executionkit_integrations.langchain import BudgetMiddleware, LangChainCostHandler

parser = make_parser(__doc__, max_cost=0.01)
parser.add_argument("--cheap-model", help="the cheaper model's name, at the same endpoint")
parser.add_argument("--cheap-input-rate", type=amount, help="its price for one input token")
parser.add_argument("--cheap-output-rate", type=amount, help="its price for one output token")
options = parse_options(
    parser, cheap_model="scripted-mini", cheap_input_rate=3e-7, cheap_output_rate=15e-7
)

rates = {
    options.model: options.rates,
    options.cheap_model: Rates(input=options.cheap_input_rate, output=options.cheap_output_rate),
}
tracker = CostTracker(name="questions", max_cost=options.max_cost)
cheap_model = chat_model(options, options.cheap_model)


@wrap_model_call
def economize(request, call_model):
    if tracker.remaining < 0.3 * tracker.max_cost:
        request = request.override(model=cheap_model)
    return call_model(request)


# The budget's middleware comes last, so that it sees the model that was chosen.
budget = BudgetMiddleware(LangChainCostHandler(tracker, rates=rates))
agent = create_agent(chat_model(options), middleware=[economize, budget])

try:
    for number in range(12):
        agent.invoke({"messages": [f"Give one fact about the number {number}."]})
except BudgetExceededError as error:
    print(error, end="\n\n")

print(tracker.report(by="model"), end="\n\n")
print(tracker)
