"""The kinds of field. Each says how it is stored, shaped in a batch, and moved."""
