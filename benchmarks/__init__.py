"""Speed and memory, measured beside the peers. docs/performance.md has the method."""
