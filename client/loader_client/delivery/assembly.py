"""Put a received batch's tensors and texts into the dict or the tuple that the trainer gets."""

from collections.abc import Sequence

import torch

from loader_client.delivery.batch import Batch, Value
from loader_client.delivery.drawing import Traits
from loader_client.protocol.messages import Malformed, Open
from loader_client.transport.received import ReceivedBatch

Assembled = Batch | tuple[Value, ...]


def assemble(
    received: ReceivedBatch,
    tensors: list[torch.Tensor],
    is_padding: torch.Tensor,
    request: Open,
    traits: Sequence[Traits],
) -> Assembled:
    """Return the batch. `tensors` has a tensor for each array of its layout."""
    batch = Batch()
    batch.traits = traits
    views: dict[str, list[torch.Tensor]] = {}
    for (array, field), tensor in zip(received.layout, tensors, strict=True):
        if request.channels_last and field.is_picture and tensor.ndim == 4:
            tensor = tensor.permute(0, 3, 1, 2)
        if array.view < 0:
            batch[array.key] = tensor
        elif array.view == 0:
            batch[array.key] = views[array.key] = [tensor]
        else:
            views[array.key].append(tensor)
    batch.update(received.texts)
    batch["is_padding"] = is_padding
    if request.fields is None:
        return batch
    if not batch.keys() >= set(request.fields):
        raise Malformed("the server's batch lacks a field")
    return tuple(batch[key] for key in request.fields)
