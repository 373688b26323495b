"""Decides each tensor's layout, from rules, presets and evidence."""
