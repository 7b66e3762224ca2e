"""Our `DataLoader` for the trainers that build loaders of their own.

Each module imports its library, and nothing else in `loader_client` imports these modules.
"""
