"""From a reader's columns to samples: each column's role, and the arrays that it becomes."""
