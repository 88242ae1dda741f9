"""The store for many machines, on Redis."""
