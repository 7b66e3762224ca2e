"""Chains with Python steps. torch is imported late here, as no other chain needs it."""
