"""Ops become one matrix and a colour plan for each sample, and then pixels in a slot."""
