"""The path of a conversion: open a source, plan its map, and run that map into a sink."""
