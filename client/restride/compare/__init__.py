"""Compares two models by their values, and drafts the recipe that turns one into the other."""
