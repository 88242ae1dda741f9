"""The user's rates, and what a call costs at them."""
