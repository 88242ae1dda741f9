"""Where totals live: memory, SQLite, Postgres or Redis. Start at `_contract.py`."""
