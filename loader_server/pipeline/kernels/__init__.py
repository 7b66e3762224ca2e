"""Compiled loops. numba builds them for this CPU on first use, and keeps them in a cache."""
