"""Jobs of many calls: preparing a model and restoring it."""
