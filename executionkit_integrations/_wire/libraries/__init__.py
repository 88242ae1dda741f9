"""The wrap of each HTTP library. None imports its library."""
