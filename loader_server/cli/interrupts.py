"""SIGINT and SIGTERM both unwind a command, which then exits with 128 + the signal."""

import signal

received: list[int] = []


def _interrupt(number: int, _: object) -> None:
    received.append(number)
    raise KeyboardInterrupt


def raise_on_signals() -> None:
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, _interrupt)
