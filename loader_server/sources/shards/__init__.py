"""Sources in shards, which hold their samples' bytes and are each read once, in order."""
