"""A string for each sample. A store keeps their UTF-8 end to end, and a batch has a list."""

from loader_client.protocol.fields import TEXT, Field
from loader_server.fields.kind import Kind


class Text(Kind):
    name = TEXT

    def field(self, name: str, is_optional: bool) -> Field:
        return Field(name, self.name, "uint8", drawn="words", is_optional=is_optional)
