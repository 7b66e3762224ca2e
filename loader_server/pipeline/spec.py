"""What a client asks for, and which of a store's fields that takes."""

from collections.abc import Container, Sequence
from dataclasses import dataclass

from loader_client import ops
from loader_client.ops import contract
from loader_client.protocol.errors import LoaderError, printable
from loader_client.protocol.fields import BOX_MASKS, BOXES, Schema
from loader_server.fields.table import kind_of


@dataclass(frozen=True)
class Spec:
    """What a stream's batches shall be.

    Attributes:
        as_levels: Images stay uint8 where they can, and the client makes the floats.
        is_narrow: The client also applies the changes to those floats, and widens masks.
        is_bucketed: A batch sampler chooses each batch's length, and perhaps its size.
        keeps_type: What a last Python step returns is not made `dtype`.
        cache_bytes: The image cache's bound. None is its default, and 0 leaves it unused.
    """

    chain: Sequence[ops.Op]
    batch_size: int
    dtype: str = "float32"
    channels_last: bool = False
    fields: Sequence[str] | None = None
    as_levels: bool = False
    is_bucketed: bool = False
    keeps_type: bool = False
    cache_bytes: int | None = 0
    is_narrow: bool = False

    @property
    def has_views(self) -> bool:
        return any(isinstance(op, ops.Views) for op in self.chain)

    def wants(self, key: str) -> bool:
        return self.fields is None or key in self.fields

    def taken(self, schema: Schema, with_blanks: Container[str]) -> Schema:
        """Return the fields that ops and Python steps see.

        If neither the client nor an op needs a field, the client also gets the samples in which it
        is blank, so nothing may read it then.
        """
        needed = {op.effect.needs for op in contract.flatten(self.chain)}
        if BOXES in needed:
            needed.add("box")  # It stands in for them.
        needed |= {x.name for x in schema if any(map(self.wants, kind_of(x).other_keys))}
        return Schema(
            field
            for field in schema
            if (not field.is_optional or field.name in (self.fields or ()))
            and (field.name not in with_blanks or self.wants(field.name) or field.name in needed)
        )

    def check_fields(self, keys: Sequence[str]) -> None:
        for name in self.fields or ():
            if name == BOX_MASKS and name not in keys:
                raise LoaderError(f"fields asks for '{name}'. Add ops.InstanceMasks() to give it.")
            if name not in keys:
                raise LoaderError(
                    f"fields asks for '{printable(name, 60)}', and these batches have only "
                    f"{printable(', '.join(keys), 2000)}. `loader-server check --list PATH` shows "
                    "how the data is read."
                )
