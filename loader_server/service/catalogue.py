"""What a server tells clients about its data."""

import hashlib
import json

import numpy as np

from loader_client.protocol import limits
from loader_client.protocol.errors import LoaderError
from loader_client.protocol.fields import BLANK_IN, BOXES, RENUMBER, Gap
from loader_client.protocol.messages import VERSION, AskColumn, Malformed, Opened, Summary
from loader_server import plugins
from loader_server.fields import mirror
from loader_server.fields.classes import BLANK_CLASS
from loader_server.fields.points import LABELLED, Points
from loader_server.fields.table import num_points
from loader_server.problems import as_utf8
from loader_server.storage import tree
from loader_server.store.reader import Store, names_of

_NUMBERED_CLASSES = 1 << 20
_SAMPLES_FOR_SIDES = 1000


class Catalogue:
    """A store as it is served. `scheme` takes the place of the store's own mirror pairs.

    `facts` is the reply to `Open`, with placeholders for all that depends on the stream.
    """

    def __init__(self, store: Store, scheme: str | None, loaded: list[plugins.Plugin]) -> None:
        self.store, self.plugins, described = store, loaded, store.description
        self.mirror = described.mirror
        if scheme and num_points(store.schema):
            self.mirror = mirror.from_flag(scheme, num_points(store.schema), tree.read)
        served = f"{store.fingerprint} {self.mirror.order} {plugins.digest(loaded)}"
        pieces = store.pieces() if store.schema.get(BOXES) else ()
        self.facts = Opened(
            version=VERSION,
            fingerprint=hashlib.sha256(served.encode()).hexdigest()[:32],
            count=len(store),
            info=self._summary(),
            mirror=self.mirror.order,
            left=self._left_points(),
            altered=described.altered,
            gap=self._gap(),
            has_given_classes=described.has_given_classes,
            has_box_class_0=any((store.boxes(rows).records["label"] == 0).any() for rows in pieces),
            warnings=[*described.notes, *described.of_skipped, *store.notes_on_size()],
            workers=0,
            window=0,
            slots=0,
            slot_bytes=0,
            affines=[],
            shared=False,
            schema=(),
        )

    def _gap(self) -> Gap | None:
        described = self.store.description
        flags = json.loads(described.recipe or "{}").get("assume", ())
        if not described.skipped or RENUMBER in flags or "skipped" in described.assumed:
            return None
        # A store of an earlier release does not say where its skipped rows stood.
        return described.gap or Gap(0, as_utf8(str(self.store.problems()[0])))

    def _summary(self) -> Summary:
        described, schema = self.store.description, self.store.schema
        names = {field.name: list(field.names) for field in schema}
        # Where classes are numbers, `classes[label]` is that number, as text.
        label = schema.get(BOXES) or schema.get("label")
        count = label.span[1] if label else 0
        numbered = map(str, range(count if count <= _NUMBERED_CLASSES else 0))
        return Summary(
            classes=list(label and label.names or numbered),
            attribute_names=names.get("attributes", []),
            value_names=names.get("values", []),
            num_landmarks=num_points(schema),
            landmark_scheme=self.mirror.scheme,
            skipped=described.skipped,
            encoding=described.settings.encoding,
            max_side=described.settings.max_side,
        )

    def _left_points(self) -> list[int]:
        """Return, of each mirror pair, the point that usually lies further left in the image."""
        if not (partners := self.mirror.order):
            return []
        rows = self.store.rows(np.arange(min(len(self.store), _SAMPLES_FOR_SIDES)))
        if fields := self.store.schema.of_kind(Points.name):
            points, known = (rows.records["labels"][key] for key in (fields[0].name, LABELLED))
        else:
            boxes = self.store.boxes(rows).records
            points, known = boxes["points"], boxes["labelled"]
        xs = points[..., 0]
        leads = ((xs[:, partners] - xs) * (known & known[:, partners])).sum(axis=0)
        return [point for point, other in enumerate(partners) if (leads[point], other) > (0, point)]

    def column(self, request: AskColumn) -> bytes | list[bytes] | None:
        """Return the classes, splits, sizes or blanks of all samples, or the paths of some."""
        store, name, most = self.store, request.name, limits.PATHS_AT_ONCE
        if name == "paths":
            indices = np.frombuffer(request.indices[: len(request.indices) // 8 * 8], "<i8")
            if len(indices) > most or ((indices < 0) | (indices >= len(store))).any():
                raise LoaderError(
                    f"paths takes sample numbers from 0 to {len(store) - 1}, {most} at a time."
                )
            return names_of(store, indices)
        if name == "size":
            return b"".join(rows.records["size"].tobytes() for rows in store.pieces())
        if name.startswith(BLANK_IN) and (key := name[len(BLANK_IN) :]) in store.description.blanks:
            return store.blanks_in(key).astype("<i8").tobytes()
        if name == "split":  # A field of the user's own may be called split too.
            return None if (splits := store.splits()) is None else splits.tobytes()
        if name != "label":
            raise Malformed("there is no such column")
        if name not in store.schema.names:
            return None
        labels = store.column(name)
        return np.where(labels == BLANK_CLASS, -1, labels).tobytes()
