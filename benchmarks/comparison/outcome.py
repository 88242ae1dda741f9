"""One contender in one scenario, judged by the provider's bill."""

from typing import NamedTuple

from tests.loopback import Bill, Provider

from .workload import CAP, cost_of

TOLERANCE = 0.10


class Outcome(NamedTuple):
    bill: float
    reported: float
    is_estimate: bool
    dearest_call: float

    @property
    def held_the_cap(self) -> bool:
        return self.bill < CAP + self.dearest_call

    @property
    def is_near_the_bill(self) -> bool:
        return abs(self.reported - self.bill) <= TOLERANCE * self.bill

    @property
    def in_cents(self) -> tuple[str, str]:
        return f"{self.bill * 100:.1f}", f"{'≈' * self.is_estimate}{self.reported * 100:.1f}"


def play(scenario, contender) -> Outcome:
    with Provider() as provider:
        total = scenario(contender, provider)
        provider.wait_idle()
    dearest_call = max(cost_of(Bill([call])) for call in provider.bill)
    return Outcome(cost_of(provider.bill), *total, dearest_call)
