"""Random `Dataset`s give torch's batches, cold and warm.

`RECIPE_SEEDS=5000` runs more of them.
"""

import os

import pytest

from loader_client.dropin import drawing
from loader_client.dropin.drawing import Window
from tests.support import oracle, recipes

pytestmark = pytest.mark.filterwarnings("ignore")
_SEEDS, _IN_A_TEST = int(os.environ.get("RECIPE_SEEDS", 200)), 25


@pytest.fixture(scope="module")
def paths(tmp_path_factory):
    return recipes.write_files(tmp_path_factory.mktemp("kinds"))


@pytest.mark.parametrize("first", range(0, _SEEDS, _IN_A_TEST))
def test_a_random_dataset_gives_torchs_batches(first, paths, tmp_path, monkeypatch):
    seen = set()
    for seed in range(first, first + _IN_A_TEST):
        monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / str(seed)))
        recipe = recipes.recipe(seed, paths)
        try:
            seen.update(oracle.counts(recipe.check()))
        except Exception as error:
            error.add_note(f"Seed {seed}: {recipe}")
            raise
    assert seen >= {"deferred", "drawn_early"}


def _resizing(paths, filter):
    lines = [f"im = Image.open(path).resize((70, 50), {filter}).crop((2, 2, 60, 40))"]
    lines.append("sample = v1.Normalize([0.5], [0.2])(v1.ToTensor()(im))")
    return recipes.Recipe(paths[:1], lines, "batch = samples", True, {})


@pytest.mark.parametrize(("filter", "wrong"), [(2, "bicubic"), (3, "lanczos"), (1, "bicubic")])
def test_the_tolerance_fails_a_wrong_filter(filter, wrong, paths, monkeypatch):
    recipe = _resizing(paths, filter)
    recipe.check()
    arguments = drawing._filter_arguments(wrong)
    monkeypatch.setattr(drawing, "_filter_arguments", lambda name: arguments)
    with pytest.raises(AssertionError, match="is off by"):
        recipe.check()


def test_the_tolerance_fails_a_shift_by_one_pixel(paths, monkeypatch):
    real = Window.cropped
    monkeypatch.setattr(Window, "cropped", lambda self, *box: real(self, *(n + 1 for n in box)))
    with pytest.raises(AssertionError, match="is off by"):
        _resizing(paths, 2).check()
