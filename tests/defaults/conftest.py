"""With two rates and a cap, and no option set, the promises hold, and nothing warns unasked."""

import pytest

from tests.wire.helpers import cost_warnings


@pytest.fixture(autouse=True)
def no_unexpected_cost_warning():
    with cost_warnings() as warned:
        yield
    assert warned == []
