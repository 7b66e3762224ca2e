"""How pixels are kept in a store."""
