from loader_client.ops.contract import *  # noqa: F403
