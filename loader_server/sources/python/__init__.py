"""Samples that a program hands to `build_store`."""
