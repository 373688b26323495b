"""Safetensors files: plain ones, and those that Restride writes with a manifest."""
