"""What the slots, the image cache and its readers need to map memory."""

# Linux's number for mapping a range's pages in one call. Python's `mmap` has no name for it.
MADV_POPULATE_READ = 22


def round_up(size: int, unit: int) -> int:
    return -(-size // unit) * unit
