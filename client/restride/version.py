"""The version of both distributions."""

__version__ = "0.3.0"
