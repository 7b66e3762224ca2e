"""What users pass as `transform` becomes ops."""
