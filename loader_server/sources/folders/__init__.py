"""A folder as the source: classes, splits, or images beside their masks."""
