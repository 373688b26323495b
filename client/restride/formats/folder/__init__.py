"""Model folders: shards with their index, a config, and the tokenizer's files."""
