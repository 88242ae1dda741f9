"""Errors, money, usage, periods and names: values that every layer uses."""
