"""What we know of providers, as tables."""
