import pytest

from tests.support import data


@pytest.fixture
def folder(tmp_path):
    """Give a folder of photos, and clear the state that Accelerate keeps for the process."""
    from accelerate.state import AcceleratorState, GradientState

    from tests.support.integrations import COUNT

    data.photos(tmp_path, COUNT)
    yield tmp_path
    AcceleratorState._reset_state(reset_partial_state=True)
    GradientState._reset_state()
