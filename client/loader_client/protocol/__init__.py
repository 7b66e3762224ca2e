"""What client and server share. With `ops`, it is all that the server imports from here."""
