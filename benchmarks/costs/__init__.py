"""The CPU cost of each op, kind of field, format, encoding and command, beside the usual library.

Run it as `python -m benchmarks.costs`. Each part is a module whose `rows` yields `Row`s.
"""
