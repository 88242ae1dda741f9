"""The options that the examples share: which model to call, at what rates, under what cap."""

import argparse
import math
import os

from executionkit_integrations import Rates

# Made up, for the scripted model. A real model needs its own.
SCRIPTED = {"model": "scripted-model", "input_rate": 3e-6, "output_rate": 15e-6}


def make_parser(description, *, max_cost):
    """Return a parser of the shared options, to which an example may add its own."""
    parser = argparse.ArgumentParser(
        description=description,
        epilog="If the endpoint needs a key, set OPENAI_API_KEY.",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("--base-url", help="an OpenAI-compatible endpoint (default: a scripted model, offline)")
    add("--model", help="the model's name at that endpoint")
    add("--input-rate", type=amount, help="the price of one input token, such as 3e-6")
    add("--output-rate", type=amount, help="the price of one output token, such as 15e-6")
    add("--cache-read-rate", type=amount, help="the price of one cached input token")
    add("--max-cost", type=amount, default=max_cost, help="the cap (default: %(default)s)")
    add("--max-tokens", type=int, default=200, help="a reply's limit (default: %(default)s)")
    return parser


def parse_options(parser, **scripted):
    """Return the options, with `rates` and `api_key` added. `base_url` is None when offline.

    `scripted` gives the offline values of an example's own options that an endpoint requires.
    """
    options = parser.parse_args()
    scripted = SCRIPTED | scripted
    missing = [name for name in scripted if getattr(options, name) is None]
    if options.base_url and missing:
        flags = ", ".join("--" + name.replace("_", "-") for name in missing)
        parser.error(f"--base-url also needs {flags}")
    if options.model and not options.base_url:
        parser.error("--model also needs --base-url")
    for name in missing:
        setattr(options, name, scripted[name])
    options.rates = Rates(
        input=options.input_rate, output=options.output_rate, cache_read=options.cache_read_rate
    )
    # The clients insist on a key, even for a server that needs none.
    options.api_key = os.environ.get("OPENAI_API_KEY") or "none"
    if not options.base_url:
        print("This is a scripted model with made-up rates. For a real one, see --help.\n")
    return options


def amount(text):
    if not 0 <= float(text) < math.inf:
        raise argparse.ArgumentTypeError(f"{text!r} is not an amount of 0 or more")
    return float(text)
