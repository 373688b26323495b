"""The calls of the model store: publish, fetch, pull, watch, list and delete."""
