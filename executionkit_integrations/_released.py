"""Keeps the pickles of the first release loadable."""
