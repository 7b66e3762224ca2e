"""The fault of one sample's file."""


class BadImage(Exception):
    """The message follows the file's name. `cause` is a few words by which faults are counted."""

    def __init__(self, cause: str, message: str) -> None:
        super().__init__(message)
        self.cause = cause
