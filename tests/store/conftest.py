from tests.support.data import without_workers  # noqa: F401
