"""The public calls, with their docstrings, and the clients that bind them."""
