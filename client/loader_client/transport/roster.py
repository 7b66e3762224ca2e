"""What has become of each server, for warnings and for `stats()`."""

import time
from dataclasses import dataclass

from loader_client.protocol.errors import printable
from loader_client.protocol.notices import Notices

PATIENCE = 2.0
_RETRY_SECONDS = 5.0


@dataclass
class Record:
    """`patience` is the silence that counts as a loss. `refusal` is why the server is not used.

    `ended` counts the streams that the server has ended since it last answered a request.
    """

    batches: int = 0
    lost: int = 0
    ended: int = 0
    refused: int = 0
    is_up: bool = False
    was_admitted: bool = False
    patience: float = PATIENCE
    refusal: str | None = None
    retry_at: float = 0.0

    def delivered(self) -> None:
        self.batches, self.patience = self.batches + 1, PATIENCE


class Roster:
    def __init__(self, notices: Notices) -> None:
        self._records: dict[str, Record] = {}
        self._notices = notices

    def __getitem__(self, address: str) -> Record:
        return self._records.setdefault(address, Record())

    def is_due(self, address: str) -> bool:
        return time.monotonic() >= self[address].retry_at

    def admit(self, address: str) -> None:
        record = self[address]
        record.is_up, record.was_admitted, record.refusal = True, True, None
        self.tell_refusals()

    def lose(self, address: str) -> None:
        record = self[address]
        record.is_up, record.lost = False, record.lost + 1
        self._notices.add(
            f"The server at {printable(address)} was lost. Its batches are asked for again, and "
            "none changes. It is used again once it answers."
        )

    def miss(self, address: str) -> None:
        record = self[address]
        record.is_up = False
        if not record.lost and record.refusal is None:
            self._notices.add(
                f"The server at {printable(address)} does not answer. Going on with the others "
                "until it does."
            )

    def refuse(self, address: str, reason: str) -> None:
        record = self[address]
        record.refused += record.refusal is None
        record.is_up, record.refusal = False, reason
        record.retry_at = time.monotonic() + _RETRY_SECONDS

    def refusals(self) -> list[str]:
        return [
            f"Not using {printable(address)}: {record.refusal}"
            for address, record in self._records.items()
            if record.refusal is not None
        ]

    def tell_refusals(self) -> None:
        """For when another server is in use. Until then, the ops may be at fault."""
        for refusal in self.refusals():
            self._notices.add(f"{refusal} Going on with the other servers.")

    def try_all_again(self) -> None:
        for record in self._records.values():
            record.refusal, record.retry_at, record.ended = None, 0.0, 0

    def stats(self) -> dict[str, float]:
        """Flat, since trainers log each entry as a number."""
        records = self._records.copy()
        stats: dict[str, float] = {
            "lost_servers": sum(record.lost for record in records.values()),
            "refused_servers": sum(record.refused for record in records.values()),
        }
        for address, record in records.items() if len(records) > 1 else ():
            stats[f"{address} up"] = int(record.is_up)
            for name in ("batches", "lost", "refused"):
                stats[f"{address} {name}"] = getattr(record, name)
        return stats
