"""The wrap of each HTTP library. None imports its library: `patches` does, if it is installed."""
