"""Budgets, and how this process keeps them in a store."""
