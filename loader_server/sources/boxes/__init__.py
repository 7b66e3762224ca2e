"""Sources with any number of boxes an image: a reader for each format, and what they share."""
