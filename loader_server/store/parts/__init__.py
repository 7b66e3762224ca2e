"""Build a source in shards. Each of its shards becomes one part of the store, on any worker."""
