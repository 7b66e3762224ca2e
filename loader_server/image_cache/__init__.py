"""The decoded images that `DataLoader`s share. Workers read and write it with no server."""
