"""Malformed requests for the validators. `python -m fuzz` runs them under atheris."""
