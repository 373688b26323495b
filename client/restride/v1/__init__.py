"""Stubs generated from protos/ by `make protos`. Never edit them."""
