"""From cells with roles to a table's arrays."""
