"""`ds.info`: what the data holds, and which keys its batches have."""

from dataclasses import dataclass

import msgspec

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
            use.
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


def info_of(greeting: Opened) -> Info:
    kinds = {field.name: field.kind for field in greeting.schema}
    return Info(**msgspec.structs.asdict(greeting.info), fields=kinds)
