"""How far estimates are from a real model's counts, on streams that give no usage.

Each prompt is streamed twice at temperature 0: with usage, and without. Needs REAL_MODEL_URL.
"""

import statistics
import warnings

from executionkit_integrations import CostWarning, Rates
from tests.providers.drivers import LangChain, LlamaIndex, run
from tests.real_model import server

STORY = (
    "The harbour town had lived on herring for three centuries, until the shoals moved north one "
    "spring and never came back. The council sold the ice house, the school lost half its pupils, "
    "and the ferry began to call only on Saturdays. What saved the place was an accident: a "
    "retired engineer noticed that the tide through the narrows never really stopped, and she "
    "spent her savings on a small turbine to prove it. "
)
MEMO = (
    "From next quarter, all purchase orders above 2,500 euros need a second signature. Finance "
    "will review outstanding invoices every Tuesday, and suppliers who have not been paid within "
    "45 days should be escalated to the department head immediately. Travel must be booked "
    "through the internal portal; exceptions require written approval beforehand. "
)
PROMPTS = [
    "Why is the sky blue?",
    "Write a short story about a lighthouse keeper.",
    "Explain how vaccines work to a ten-year-old, with one everyday comparison.",
    "List five things to check before buying a used bicycle, and say why each matters.",
    "Draft a polite email that asks a colleague to send the report by Friday.",
    f"Continue this story.\n\n{STORY}",
    f"Summarise this memo in plain words.\n\n{MEMO}",
    f"What do these two texts have in common?\n\n{STORY}\n\n{MEMO}",
]
RATES = Rates(input=1e-6, output=4e-6, cache_read=1e-6)


def measure() -> list[list[str]]:
    warnings.simplefilter("ignore", CostWarning)
    rows = [["Error in", "Median", "Worst", "Of the sum"]]
    for framework in (LangChain, LlamaIndex):
        pairs = [[_stream(framework, each, usage) for usage in (False, True)] for each in PROMPTS]
        for name, read in (
            ("output tokens", lambda tracker: tracker.usage.output_tokens),
            ("cost", lambda tracker: tracker.total_cost),
        ):
            estimates, exact = ([read(pair[side]) for pair in pairs] for side in (0, 1))
            errors = [abs(a / b - 1) for a, b in zip(estimates, exact, strict=True)]
            in_sum = sum(estimates) / sum(exact) - 1
            sizes = [f"{size(errors):.0%}" for size in (statistics.median, max)]
            rows.append([f"{framework.name}, {name}", *sizes, f"{in_sum:+.0%}"])
    return rows


def _stream(framework, prompt, stream_usage):
    model = server.chat_model(framework, stream_usage=stream_usage, max_tokens=120)
    with framework.handler(rates=RATES, stream_usage=stream_usage) as handler:
        run(framework, model, streamed=True, prompt=prompt)
    assert bool(handler.tracker.estimated_part) != stream_usage
    return handler.tracker
