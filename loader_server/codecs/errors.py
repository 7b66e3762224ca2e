"""The fault of one sample's file."""


class BadImage(Exception):
    """Its text follows the file's name. `cause` is a few words to count by."""

    def __init__(self, cause: str, message: str) -> None:
        super().__init__(message)
        self.cause = cause
