"""The kinds of label files: which one a file is, and a reader for each."""
