"""Worker processes, for building and for serving: one pool, and one channel to each."""
