"""Label files, as people have them, become one table of samples."""
