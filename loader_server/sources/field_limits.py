"""The limit on how many fields a sample has."""

from loader_client.protocol import limits
from loader_client.protocol.errors import LoaderError, printable
from loader_server.sources.column_names import listed
from loader_server.sources.table import Table, location


def check_count(where: str, names: list[str], advice: str) -> None:
    if len(names) > limits.FIELDS:
        raise LoaderError(
            f"{where}: {len(names)} fields are past the limit of {limits.FIELDS}, from "
            f"{printable(names[limits.FIELDS])} on. {advice}"
        )


def check_columns(where: str, names: list[str]) -> None:
    check_count(where, names, "Give some of the columns the role values or skip, with --column.")


def trim(table: Table) -> None:
    """Leave out fields that nobody asked for, the last first, until the table is in the limit."""
    spare = [key for key in table.keys if table.is_spare(key)]
    left_out = spare[max(len(spare) + limits.FIELDS - len(table.keys), 0) :]
    table.remove(*left_out)
    check_columns(location(table.file, 0), table.keys)
    if left_out:
        table.notes.append(
            f"{printable(table.file)}: these columns get no field of their own, as a sample may "
            f"have {limits.FIELDS}: {listed(left_out)}. Skip others with --column."
        )
