"""Render chains with Python steps. torch is imported only once a step needs it."""
