"""From a file's bytes to rows of cells, before any column has a role."""
