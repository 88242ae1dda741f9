"""The provider's bill. It shares no code with the package whose totals it checks."""

from dataclasses import dataclass
from decimal import Decimal, localcontext


@dataclass(frozen=True, kw_only=True)
class BilledCall:
    """One call. Input includes cache and audio; output includes reasoning and audio."""

    api: str
    model: str
    input_tokens: int = 0
    output_tokens: int = 0
    cache_read_tokens: int = 0
    cache_write_5m_tokens: int = 0
    cache_write_1h_tokens: int = 0
    reasoning_tokens: int = 0
    audio_input_tokens: int = 0
    audio_output_tokens: int = 0
    image_input_tokens: int = 0
    images: int = 0
    embedding_tokens: int = 0
    searches: int = 0
    tier: str | None = None

    @property
    def cache_write_tokens(self):
        return self.cache_write_5m_tokens + self.cache_write_1h_tokens

    @property
    def uncached_input_tokens(self):
        return self.input_tokens - self.cache_read_tokens - self.cache_write_tokens

    @property
    def total_tokens(self):
        return self.input_tokens + self.output_tokens


def _sum_of(count):
    return property(lambda bill: sum(getattr(call, count) for call in bill))


class Bill(list):
    """The billed calls, in the order in which they ended, with the sum of each count."""

    input_tokens = _sum_of("input_tokens")
    output_tokens = _sum_of("output_tokens")
    total_tokens = _sum_of("total_tokens")
    uncached_input_tokens = _sum_of("uncached_input_tokens")
    cache_read_tokens = _sum_of("cache_read_tokens")
    cache_write_tokens = _sum_of("cache_write_tokens")
    cache_write_5m_tokens = _sum_of("cache_write_5m_tokens")
    cache_write_1h_tokens = _sum_of("cache_write_1h_tokens")
    reasoning_tokens = _sum_of("reasoning_tokens")
    audio_input_tokens = _sum_of("audio_input_tokens")
    audio_output_tokens = _sum_of("audio_output_tokens")
    embedding_tokens = _sum_of("embedding_tokens")
    image_input_tokens = _sum_of("image_input_tokens")
    images = _sum_of("images")
    searches = _sum_of("searches")

    def where(self, **fields):
        """The part of the bill whose calls have these values."""
        return Bill(c for c in self if all(getattr(c, k) == v for k, v in fields.items()))

    def cost(
        self,
        *,
        input=None,
        output=None,
        cache_read=None,
        cache_write=None,
        cache_write_1h=None,
        audio_input=None,
        audio_output=None,
        image_input=None,
        embedding=None,
        per_search=None,
        per_request=0,
        per_image=0,
    ):
        """The float nearest to the exact cost at these per-token rates.

        Cache and audio rates fall back to `input` or `output`. Any other rate that the bill
        needs must be given, so that a test cannot price something at zero by mistake.
        """
        media = self.audio_input_tokens + self.image_input_tokens
        lines = [
            ("input", self.uncached_input_tokens - media, [input]),
            ("image_input", self.image_input_tokens, [image_input, input]),
            ("per_image", self.images, [per_image]),
            ("output", self.output_tokens - self.audio_output_tokens, [output]),
            ("cache_read", self.cache_read_tokens, [cache_read, input]),
            ("cache_write", self.cache_write_5m_tokens, [cache_write, input]),
            ("cache_write_1h", self.cache_write_1h_tokens, [cache_write_1h, cache_write, input]),
            ("audio_input", self.audio_input_tokens, [audio_input, input]),
            ("audio_output", self.audio_output_tokens, [audio_output, output]),
            ("embedding", self.embedding_tokens, [embedding]),
            ("per_search", self.searches, [per_search]),
            ("per_request", len(self), [per_request]),
        ]
        total = Decimal(0)
        with localcontext(prec=100):
            for name, count, rates in lines:
                rate = next((rate for rate in rates if rate is not None), None)
                if count and rate is None:
                    raise TypeError(f"The bill has {count} to price with {name}=, which is missing")
                total += count * Decimal(str(rate or 0))
        return float(total)
