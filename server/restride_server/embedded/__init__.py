"""The engine and the store as a client in this process uses them, with no serialization and no copy."""
