"""One SQL store, with a thin part for each of SQLite and Postgres."""
