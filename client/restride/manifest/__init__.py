"""The manifest: a tensor map in its stored form, with what explains it."""
