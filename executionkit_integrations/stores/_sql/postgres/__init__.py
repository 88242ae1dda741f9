"""The store for the machines that share a Postgres database."""
