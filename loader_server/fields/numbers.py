"""Numbers that no op changes: flags, measurements, ids, and arrays of one shape."""

from loader_server.fields.kind import LabelKind


class Numbers(LabelKind):
    name = "numbers"
