"""The ops that a `ZmqDataset` sends to its server. Each is plain data: see docs/reference.md.

`contract` and `converted` are what the server knows beside these. The other modules are private.
"""

from typing import TYPE_CHECKING

from loader_client.ops._base import BY_NAME
from loader_client.ops._base import Op as Op
from loader_client.ops._geometry import *  # noqa: F403
from loader_client.ops._nesting import *  # noqa: F403
from loader_client.ops._values import *  # noqa: F403

if not TYPE_CHECKING:  # A checker would take this list for empty. Without it, it follows the stars.
    __all__ = sorted([*BY_NAME, "Op", "Python"])

    def __dir__() -> list[str]:
        return __all__
