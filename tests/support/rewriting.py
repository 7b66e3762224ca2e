"""A relay that rewrites a real server's replies, to stand for a broken or a newer server."""

import contextlib
import threading

import msgspec
import numpy as np
import zmq

from loader_client.protocol.arrays import ALIGNMENT, Array
from loader_client.protocol.fields import ANY_LENGTH, Field


@contextlib.contextmanager
def rewriting(real, near_address, rewrite):
    """`rewrite` takes a reply as a dict and its frames, and gives a list of such pairs to send."""
    done = threading.Event()

    def relay():
        with (
            zmq.Context() as context,
            context.socket(zmq.ROUTER) as near,
            context.socket(zmq.DEALER) as far,
        ):
            near.linger = far.linger = 0
            near.bind(near_address)
            far.connect(real)
            while not done.is_set():
                if near.poll(5):
                    client, request = near.recv_multipart()
                    far.send(request)
                if far.poll(5):
                    head, *frames = far.recv_multipart()
                    for reply, rest in rewrite(msgspec.msgpack.decode(head), frames):
                        near.send_multipart([client, msgspec.msgpack.encode(reply), *rest])

    thread = threading.Thread(target=relay)
    thread.start()
    try:
        yield near_address
    finally:
        done.set()
        thread.join()


NEW_FIELDS = [
    Field("caption", "text"),
    Field("id", "numbers", "uint64"),
    Field("cube", "numbers", "float64", (2, 1, 1, 3)),
    Field("nothing", "numbers", "float32", (ANY_LENGTH, 4)),
    Field("second", "image", shape=(ANY_LENGTH,) * 3),
]


def new_arrays(count):
    return {
        "id": np.arange(count, dtype=np.uint64) + np.uint64(2**63),
        "cube": np.arange(count * 6, dtype=np.float64).reshape(count, 2, 1, 1, 3),
        "nothing": np.zeros((count, 0, 4), np.float32),
    }


def captions(count):
    return [f"caption {at} é" for at in range(count)]


def with_new_fields(reply, frames, is_text_only=False):
    """Add `NEW_FIELDS` to a stream of photos over TCP. `second` has the bytes of `image`."""
    if reply["type"] == "opened":
        reply["schema"] += NEW_FIELDS
    if reply["type"] != "batch":
        return [(reply, frames)]
    arrays, data = msgspec.msgpack.decode(reply["arrays"], type=list[Array]), frames[0]
    count = arrays[0].shape[0]
    arrays += [
        msgspec.structs.replace(each, key="second") for each in arrays if each.key == "image"
    ]
    for key, values in new_arrays(count).items():
        data += bytes(-len(data) % ALIGNMENT)
        arrays.append(Array(key, -1, values.dtype.name, values.shape, len(data)))
        data += values.tobytes()
    if is_text_only:
        arrays, data = [], b""
    reply |= {"arrays": msgspec.msgpack.encode(arrays), "size": len(data)}
    return [(reply | {"texts": {"caption": captions(count)}}, [data])]
