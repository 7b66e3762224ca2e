"""Which of a table's landmarks swap in a mirror."""

from loader_client.protocol.fields import BOX_LANDMARKS
from loader_server.fields.mirror import Mirror, choose
from loader_server.sources.table import Table
from loader_server.storage import tree


def of_table(flag: str | None, table: Table) -> Mirror:
    """For its landmarks, or else for its boxes' points."""
    key = "landmarks" if "landmarks" in table.columns else BOX_LANDMARKS
    names = table.names.get(key, [])
    if flag is None and table.mirror_order:
        return Mirror("file", table.mirror_order)
    if flag is None and not names and table.assumed.all().get("skeleton") == "all":
        return Mirror(None, None, "Its skeletons differ: --assume skeleton=NAME reads one of them.")
    if key in table.columns or table.boxes is None:
        return choose(flag, table.columns[key], table.columns["labelled"], names, tree.read)
    records = table.boxes.records
    return choose(flag, records["points"], records["labelled"], names, tree.read)
