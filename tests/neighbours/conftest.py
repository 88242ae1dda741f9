from tests.wire.conftest import backoffs  # noqa: F401 (It is a fixture.)
