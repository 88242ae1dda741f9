import pytest

# These modules hold checks that several test files share.
pytest.register_assert_rewrite(
    *(f"{__name__}.{name}" for name in ("hard_replies", "matrix", "recorded"))
)
