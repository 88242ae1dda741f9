"""A llama.cpp server at REAL_MODEL_URL, started with --metrics."""

import json
import os
from urllib.request import urlopen


def url():
    return os.environ["REAL_MODEL_URL"].rstrip("/")


def model_name():
    with urlopen(f"{url()}/v1/models") as reply:
        return json.load(reply)["data"][0]["id"]


def counters():
    """The prompt tokens that it has processed, so without cache reads, and those generated."""
    with urlopen(f"{url()}/metrics") as reply:
        lines = reply.read().decode().splitlines()
    values = dict(line.split() for line in lines if line and not line.startswith("#"))
    names = ("llamacpp:prompt_tokens_total", "llamacpp:tokens_predicted_total")
    return [int(float(values[name])) for name in names]


def chat_model(framework, *, stream_usage=True, **options):
    options |= {"model": model_name(), "temperature": 0}
    if framework.name == "LangChain":
        return framework.models.openai_chat(url(), stream_usage=stream_usage, **options)
    from llama_index.llms.openai_like import OpenAILike

    return OpenAILike(api_base=f"{url()}/v1", api_key="none", is_chat_model=True, **options)
