"""The reply to `Open`, from what is known of the data, of the ops, and of the stream's slots."""

from dataclasses import dataclass

from loader_client.protocol import messages
from loader_client.protocol.fields import Gap
from loader_client.protocol.messages import Opened, Summary
from loader_server.service.memory import Ring
from loader_server.service.worker_messages import Description


@dataclass(frozen=True)
class Facts:
    """What every client is told of the data. The fields are as in `Opened`."""

    fingerprint: str
    count: int
    info: Summary
    mirror: list[int] | None
    left: list[int]
    altered: list[str]
    warnings: list[str]
    gap: Gap | None
    blanks: dict[str, str]
    has_given_classes: bool
    has_box_class_0: bool


@dataclass(frozen=True)
class Delivery:
    """How one stream gets its batches. The last three are for a local client only."""

    ring: Ring
    is_shared: bool
    workers: int
    window: int
    is_resized: bool
    lifeline: bytes = b""
    token: bytes = b""
    store: bytes = b""


def greet(facts: Facts, description: Description, delivery: Delivery) -> Opened:
    return Opened(
        version=messages.VERSION,
        fingerprint=facts.fingerprint,
        count=facts.count,
        info=facts.info,
        mirror=facts.mirror,
        left=facts.left,
        altered=facts.altered,
        warnings=facts.warnings,
        gap=facts.gap,
        blanks={key: facts.blanks[key] for key in description.blanks},
        has_given_classes=facts.has_given_classes,
        has_box_class_0=facts.has_box_class_0,
        affines=description.affines,
        probe=description.probe,
        schema=description.schema,
        as_written=description.as_written,
        slots=delivery.ring.slots,
        slot_bytes=delivery.ring.slot_bytes,
        shared=delivery.is_shared,
        workers=delivery.workers,
        window=delivery.window,
        windows=delivery.is_resized,
        lifeline=delivery.lifeline,
        token=delivery.token,
        store=delivery.store,
    )
