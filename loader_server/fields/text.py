"""A string for each sample. A store keeps their UTF-8 end to end, and a batch has a list."""

from loader_client.protocol.fields import TEXT, Field
from loader_server.fields.kind import Kind

# This is neither UTF-8 nor a whole record, so it stands for a blank text or blank boxes.
BLANK_BYTES = b"\xff"


class Text(Kind):
    name = TEXT

    def field(self, name: str, is_optional: bool) -> Field:
        return Field(name, self.name, "uint8", drawn="words", is_optional=is_optional)
