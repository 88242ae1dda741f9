"""Tokens and cost as OpenTelemetry metrics. It needs: pip install opentelemetry-sdk"""

import sys

from _langchain_model import chat_model
from _options import make_parser, parse_options
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import ConsoleMetricExporter, PeriodicExportingMetricReader

from executionkit_integrations import BudgetExceededError, CostTracker
from executionkit_integrations.langchain import LangChainCostHandler

options = parse_options(make_parser(__doc__, max_cost=0.10))

# Put your own exporter here, such as OTLPMetricExporter().
exporter = ConsoleMetricExporter(out=sys.stdout)
metrics = MeterProvider([PeriodicExportingMetricReader(exporter)])
meter = metrics.get_meter("example")
tokens = meter.create_histogram(
    "gen_ai.client.token.usage",
    unit="{token}",
    explicit_bucket_boundaries_advisory=[4**power for power in range(14)],
)
# The GenAI conventions have no metric of cost, so the names that begin with "app." are ours.
# A plain counter would drop the negative cost that corrects an estimate which was too high.
cost = meter.create_up_down_counter("app.llm.cost", description="In the currency of the rates")


def export(call):
    attributes = {
        "gen_ai.operation.name": "chat",
        "gen_ai.provider.name": "openai",
        "gen_ai.response.model": call.model,
    }
    cost.add(float(call.cost), attributes)
    # A histogram cannot take a value back, so it gets neither estimates nor their corrections.
    if call.usage.llm_calls and not call.estimated:
        tokens.record(call.usage.input_tokens, attributes | {"gen_ai.token.type": "input"})
        tokens.record(call.usage.output_tokens, attributes | {"gen_ai.token.type": "output"})


tracker = CostTracker(name="metrics", max_cost=options.max_cost)
tracker.subscribe(export)
model = chat_model(options)

try:
    with LangChainCostHandler(tracker, rates=options.rates):
        for number in range(3):
            model.invoke(f"Give one fact about the number {number}.")
except BudgetExceededError as error:
    print(error)

metrics.shutdown()  # This exports what is left.
print(tracker)
