"""One handler an operation: a request in, a job out. The embedded transport and the server share them."""
