"""Benchmarks, each of which runs as `python -m benchmarks.NAME` and prints its targets.

page       The figures of docs/performance.md. This is `make bench`.
costs      The CPU cost of each op, kind of field, source and encoding.
speed      `ZmqDataset` beside its peers on many recipes, with detection and richer samples.
dropin     Our `DataLoader` beside torch's.
stores     Builds, the first start, and stores that are not in memory.
fidelity   How close the pixels come to torchvision's.
shards     WebDataset and Parquet, beside their usual loaders.
network    TCP, encryption and several servers.
faults     Killed processes, and several jobs on one server.
scale      A million samples, and many workers and ranks.
training   Whether a model learns as well, and how long its trainer waits.
gpu        The CUDA path. This is `make gpu-check`.

They draw their own data unless `--faces` and `--photos` name some, and write their results into
bench-results.
"""
