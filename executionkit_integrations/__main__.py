"""`python -m executionkit_integrations` is `executionkit-cost`."""

from ._cli import main

if __name__ == "__main__":
    raise SystemExit(main())
