"""Plug-ins that other programs load. Nothing else in Restride imports them."""
