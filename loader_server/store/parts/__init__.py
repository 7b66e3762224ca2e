"""A build is cut into parts, which any worker can make: a shard, or some of a list's images."""
