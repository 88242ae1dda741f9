"""The bill and the reported total under one cap: this package beside the frameworks' counters."""
