"""The cap, the prices and the texts that every contender meets."""

from llama_index.core.utils import get_tokenizer

from tests.loopback import Reply

CAP = 0.10
CALLS = 64  # What each scenario tries to make.
MODEL, EMBEDDING_MODEL = "gpt-4o", "text-embedding-3-large"
# `get_openai_callback` takes no rates, so all the others get the ones in its table.
RATES = {"input": 2.5e-6, "output": 10e-6, "cache_read": 1.25e-6}
EMBEDDING_RATE = 0.13e-6
DEARER_MODEL = "gpt-4-turbo"  # What a gateway serves in place of MODEL.
RATES_BY_MODEL = {
    MODEL: RATES,
    DEARER_MODEL: {"input": 10e-6, "output": 30e-6, "cache_read": 10e-6},
}

PASSAGE = 6 * (
    "The railway reached the valley in the autumn of 1887, and within ten years the weekly market "
    "had moved from the church square to the station yard. Farmers who had always sold their milk "
    "as cheese could now send it fresh to the city, where it fetched nearly twice the price. The "
    "carters, who had opposed the line for a generation, mostly ended up working for it. "
)
PASSAGES_PER_PROMPT = 8
PROMPT = PASSAGE * PASSAGES_PER_PROMPT
DOCUMENTS = [f"{number}. {PASSAGE}" for number in range(500)]
QUESTION = "When did the railway reach the valley?"
OUTPUT_TOKENS = 100


def count_tokens(text: str) -> int:
    """By OpenAI's cl100k_base, which LlamaIndex ships and `TokenCountingHandler` uses."""
    return len(get_tokenizer()(text))


def reply_to(request, **fields) -> Reply:
    """Bills input by a real tokenizer, so that an estimate is judged against a real count."""
    texts = request.get("input") or [each["content"] or "" for each in request["messages"]]
    return Reply(
        " ".join(["word"] * OUTPUT_TOKENS),
        input_tokens=sum(map(count_tokens, texts)),
        output_tokens=OUTPUT_TOKENS,
        **fields,
    )


def cost_of(bill) -> float:
    rates = RATES_BY_MODEL[DEARER_MODEL] if bill.where(model=DEARER_MODEL) else RATES
    return bill.cost(**rates, embedding=EMBEDDING_RATE)
