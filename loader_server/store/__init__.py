"""The LMDB store: building it, its versions, its encodings, and reading it."""
