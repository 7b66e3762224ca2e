"""The `DataLoader` that takes the place of torch's, and its parts."""
