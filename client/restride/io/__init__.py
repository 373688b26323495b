"""Reads and writes files, whatever their format."""
