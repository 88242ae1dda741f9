"""Where totals live: memory, SQLite or Redis, behind the contract in `_base`."""
