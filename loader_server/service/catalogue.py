"""What a server tells clients about its data."""

import hashlib
import json
import os

import numpy as np

from loader_client.protocol import limits
from loader_client.protocol.errors import LoaderError
from loader_client.protocol.fields import BLANK_IN, BOXES, RENUMBER, Gap
from loader_client.protocol.messages import AskColumn, Column, Malformed, Summary
from loader_server import plugins
from loader_server.fields import mirror
from loader_server.fields.classes import BLANK_CLASS
from loader_server.fields.points import LABELLED, Points
from loader_server.fields.table import num_points
from loader_server.problems import as_utf8
from loader_server.service.greeting import Facts
from loader_server.service.worker_messages import Setup
from loader_server.storage import tree
from loader_server.store.reader import Store, StoredRows, names_of

_NUMBERED_CLASSES = 1 << 20
_SAMPLES_FOR_SIDES = 1000


class Catalogue:
    """`scheme` takes the place of the store's own mirror pairs."""

    def __init__(self, store: Store, scheme: str | None, loaded: list[plugins.Plugin]) -> None:
        self.store, self.plugins = store, loaded
        self.mirror = store.description.mirror
        if scheme and num_points(store.schema):
            self.mirror = mirror.from_flag(scheme, num_points(store.schema), tree.read)
        served = f"{store.fingerprint} {self.mirror.order} {plugins.digest(loaded)}"
        self.facts = Facts(
            fingerprint=hashlib.sha256(served.encode()).hexdigest()[:32],
            count=len(store),
            info=self._summary(),
            mirror=self.mirror.order,
            left=self._left_points(),
            altered=store.description.altered,
            gap=self._gap(),
            blanks=store.description.blanks,
            has_given_classes=store.description.has_given_classes,
            has_box_class_0=self._has_box_class_0(),
            warnings=self._warnings(),
        )

    def _points(self, rows: StoredRows) -> tuple[np.ndarray, np.ndarray]:
        """These samples' or their boxes', with which of them are labelled."""
        for field in self.store.schema.of_kind(Points.name):
            return rows.records["labels"][field.name], rows.records["labels"][LABELLED]
        records = self.store.boxes(rows).records
        return records["points"], records["labelled"]

    def _gap(self) -> Gap | None:
        described = self.store.description
        flags = json.loads(described.recipe or "{}").get("assume", ())
        if not described.skipped or RENUMBER in flags or "skipped" in described.assumed:
            return None
        # A store of an earlier release does not say where its skipped rows stood.
        return described.gap or Gap(0, as_utf8(str(self.store.problems()[0])))

    def _has_box_class_0(self) -> bool:
        pieces = self.store.pieces() if self.store.schema.get(BOXES) else ()
        return any((self.store.boxes(rows).records["label"] == 0).any() for rows in pieces)

    def _warnings(self) -> list[str]:
        described = self.store.description
        return [*described.notes, *described.of_skipped, *self.store.notes_on_size()]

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
        """Of each mirror pair, the point that usually lies further left in the image."""
        if not (partners := self.mirror.order):
            return []
        some = np.arange(min(len(self.store), _SAMPLES_FOR_SIDES))
        points, known = self._points(self.store.rows(some))
        xs = points[..., 0]
        leads = ((xs[:, partners] - xs) * (known & known[:, partners])).sum(axis=0)
        return [at for at, to in enumerate(partners) if (leads[at], to) > (0, at)]

    def worker_setup(self) -> Setup:
        return Setup(os.fsencode(self.store.folder), self.store.manifest, self.mirror, self.plugins)

    def column(self, request: AskColumn) -> Column:
        """Return the classes, splits, sizes or blanks of all samples, or the paths of some."""
        store, name = self.store, request.name
        if name == "paths":
            indices = np.frombuffer(request.indices[: len(request.indices) // 8 * 8], "<i8")
            if (
                len(indices) > limits.PATHS_AT_ONCE
                or ((indices < 0) | (indices >= len(store))).any()
            ):
                raise LoaderError(
                    f"paths takes sample numbers from 0 to {len(store) - 1}, "
                    f"{limits.PATHS_AT_ONCE} at a time."
                )
            return Column(id=request.id, values=names_of(store, indices))
        if name == "size":
            sizes = b"".join(rows.records["size"].tobytes() for rows in store.pieces())
            return Column(id=request.id, values=sizes)
        if name.startswith(BLANK_IN) and (key := name[len(BLANK_IN) :]) in self.facts.blanks:
            return Column(id=request.id, values=store.blanks_in(key).astype("<i8").tobytes())
        if name not in ("label", "split"):
            raise Malformed("there is no such column")
        # A field of the user's own may be called split too.
        if name == "split":
            column = store.splits()
        else:
            column = store.column(name) if name in store.schema.names else None
            column = None if column is None else np.where(column == BLANK_CLASS, -1, column)
        return Column(id=request.id, values=None if column is None else column.tobytes())
