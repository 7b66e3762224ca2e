"""What a server tells clients about its data."""

import hashlib

import msgspec
import numpy as np

from loader_client.protocol import limits
from loader_client.protocol.errors import LoaderError
from loader_client.protocol.messages import AskColumn, Column, Malformed
from loader_client.protocol.untyped import Message
from loader_server import plugins
from loader_server.service.greeting import Facts
from loader_server.service.worker_messages import Setup
from loader_server.sources import mirror
from loader_server.store.reader import Store


class Catalogue:
    def __init__(self, store: Store, scheme: str | None, loaded: list[plugins.Plugin]) -> None:
        self.store, self.plugins = store, loaded
        header, arrays = store.header, store.arrays
        self.mirror = mirror.Mirror(**header["mirror"])
        if scheme and "landmarks" in arrays:
            self.mirror = mirror.choose(scheme, arrays["landmarks"], arrays["labelled"], [])
        names, settings = header["names"], header["settings"]
        served = f"{store.fingerprint} {self.mirror.order} {plugins.digest(loaded)}"
        self.greeting: Message = {
            "fingerprint": hashlib.sha256(served.encode()).hexdigest()[:32],
            "count": len(store),
            "mirror": self.mirror.order,
            "left": self._left_points(),
            "altered": [word for word in ("shrunk", "recompressed") if header[word]],
            "info": {
                "classes": names.get("classes") or self._numbered_classes(),
                "attribute_names": names.get("attribute_names", []),
                "value_names": names.get("value_names", []),
                "num_landmarks": arrays["labelled"].shape[1] if "labelled" in arrays else 0,
                "landmark_scheme": self.mirror.scheme,
                "skipped": header["skipped"],
                "encoding": settings["encoding"],
                "max_side": settings["max_side"],
            },
        }
        self.facts = msgspec.convert(self.greeting, Facts)

    def _left_points(self) -> list[int]:
        """Of each mirror pair, the point that usually lies further left in the image."""
        if not self.mirror.order:
            return []
        xs, known = (
            self.store.arrays["landmarks"][:1000, :, 0],
            self.store.arrays["labelled"][:1000],
        )
        partners = self.mirror.order
        leads = ((xs[:, partners] - xs) * (known & known[:, partners])).sum(axis=0)
        return [at for at, to in enumerate(partners) if (leads[at], to) > (0, at)]

    def _numbered_classes(self) -> list[str]:
        """Where classes are numbers, `classes[label]` is that number, as text."""
        count = self.store.header["num_classes"]
        return [str(number) for number in range(count)] if count <= 1 << 20 else []

    def worker_setup(self) -> Setup:
        return Setup(str(self.store.path), self.mirror, self.plugins)

    def column(self, request: AskColumn) -> Column:
        """Classes or splits for all samples, or the paths of some."""
        name = request.name
        if name == "paths":
            data = request.indices
            indices = np.frombuffer(data[: len(data) // 8 * 8], "<i8")
            if (
                len(indices) > limits.PATHS_AT_ONCE
                or ((indices < 0) | (indices >= len(self.store))).any()
            ):
                raise LoaderError(
                    f"paths takes sample numbers from 0 to {len(self.store) - 1}, "
                    f"{limits.PATHS_AT_ONCE} at a time."
                )
            return Column(id=request.id, values=self.store.paths(indices.tolist()))
        if name not in ("label", "split"):
            raise Malformed("there is no such column")
        column = self.store.arrays.get(name)
        return Column(id=request.id, values=None if column is None else column.tobytes())
