"""The life of a call under the handlers that see it. Start at `call.py`."""
