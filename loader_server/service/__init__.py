"""The running server: a dispatcher, its workers, their slots, and the ways to reach it."""
