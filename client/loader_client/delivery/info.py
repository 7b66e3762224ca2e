"""`ds.info`: what the data holds, and which keys its batches have."""

from collections.abc import Iterable
from dataclasses import dataclass

import msgspec

from loader_client.protocol import release1
from loader_client.protocol.messages import Opened


@dataclass(frozen=True)
class Info:
    """What the store holds.

    Attributes:
        classes: `classes[label]` is a class's name, or its number as text. With boxes, they
            are those of `box_labels`.
        attribute_names: The columns of `batch["attributes"]`.
        value_names: The columns of `batch["values"]`.
        num_landmarks: Points in each sample or in each of its boxes, or 0.
        landmark_scheme: The scheme that says which points swap in a mirror, if there is one.
        skipped: How many listed samples the build left out.
        encoding: How the store keeps pixels.
        max_side: The store's `--max-side`.
        fields: Each batch key's kind, such as "image", "class" or "text", under the transform in
            use. A release 1 server reveals some keys only with its first batch.
    """

    classes: list[str]
    attribute_names: list[str]
    value_names: list[str]
    num_landmarks: int
    landmark_scheme: str | None
    skipped: int
    encoding: str
    max_side: int
    fields: dict[str, str]

    def __getitem__(self, name: str) -> object:
        """The attribute of this name."""
        return vars(self)[name]


def info_of(greeting: Opened, seen_keys: Iterable[str] = ()) -> Info:
    """`seen_keys` are those of a batch of this stream."""
    keys = release1.revealed_keys(greeting).union(seen_keys)
    kinds = {field.name: field.kind for field in release1.schema_of(greeting) if field.name in keys}
    return Info(**msgspec.structs.asdict(greeting.info), fields=kinds)
