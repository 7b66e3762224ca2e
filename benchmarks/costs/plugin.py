"""The plugin that the row of `ops.Custom` runs."""

from loader_server import op


@op
def invert(sample, rng):
    sample["image"] = 255 - sample["image"]
    return sample
