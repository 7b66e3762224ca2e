"""Hand one sample to a plugin's function, and take back what it made of it."""

import copy
import random
import sys
from dataclasses import dataclass
from typing import Any

import cv2
import numpy as np

from loader_client import ops
from loader_client.protocol import limits
from loader_client.protocol.arrays import unpacked
from loader_client.protocol.errors import LoaderError, printable
from loader_client.protocol.fields import BOX_MASKS
from loader_server import plugins
from loader_server.fields.kind import Arrays
from loader_server.fields.table import RESERVED
from loader_server.pipeline.planner import Outputs, Planner, generator


def seed_libraries(seed: int) -> None:
    """Seed the global generators of the libraries that the user's code may call."""
    random.seed(seed)
    np.random.seed(seed)
    cv2.setRNGSeed(seed >> 1)
    if torch := sys.modules.get("torch"):
        # With the same seed, torch's Mersenne Twister would repeat numpy's numbers.
        torch.default_generator.manual_seed(seed ^ 0x9E3779B9)


@dataclass(frozen=True)
class PluginCall:
    """The step of a plan that calls a plugin's function for each active sample."""

    active: np.ndarray
    op: ops.Custom
    channels: int
    target_channels: int
    seeds: np.ndarray
    library_seeds: np.ndarray

    def apply(self, canvases: Arrays, sample: int, outputs: Outputs) -> None:
        if not self.active[sample]:
            return
        homes = {key: array[sample, ...] for key, array in outputs.work.items()}
        for key, canvas in canvases.items():
            if (self.channels if key in outputs.inputs else self.target_channels) == 1:
                homes[key] = canvas[..., :1]
            else:  # numpy would copy three of four bytes twenty times as slowly as OpenCV.
                is_rgbx = canvas.itemsize == 1
                homes[key] = cv2.cvtColor(canvas, cv2.COLOR_RGBA2RGB) if is_rgbx else canvas
        if (bits := homes.get(BOX_MASKS)) is not None:
            homes[BOX_MASKS] = unpacked(bits, -(-outputs.size[0] // outputs.mask_stride))
        texts = {key: strings[sample] for key, strings in outputs.texts.items()}
        where = f"The plugin op {printable(self.op.name)}, on {outputs.name_of(sample)},"
        had_torch = "torch" in sys.modules
        try:
            result = self._seeded_call(homes, texts, sample)
            if not had_torch and "torch" in sys.modules:
                # The function imported torch itself, after the seeding.
                result = self._seeded_call(homes, texts, sample)
        except (Exception, SystemExit) as error:
            raise LoaderError(f"{where} failed:\n{plugins.traceback_of(error)}") from None
        # A function may leave out the fields that have names of their own. They stay as they are.
        keys = homes.keys() | texts.keys()
        if not isinstance(result, dict) or not keys & RESERVED <= result.keys() <= keys:
            names = printable(", ".join([*homes, *texts]))
            raise LoaderError(f"{where} must return the sample, with its keys: {names}.")
        for key, value in result.items():
            if key in texts:
                outputs.texts[key][sample] = checked_text(value, key, where)
                continue
            array, home = np.asarray(value), homes[key]
            casting: Any = "no" if home.dtype == np.uint8 else "same_kind"
            if array.shape != home.shape or not np.can_cast(array.dtype, home.dtype, casting):
                raise LoaderError(
                    f"{where} returned {printable(key)} as {array.shape} {array.dtype}. It must "
                    f"stay {home.shape} {home.dtype}."
                )
            home[...] = array
        if bits is not None:
            bits[...] = np.packbits(homes[BOX_MASKS], axis=-1)
        for key, canvas in canvases.items():
            if homes[key].shape[2] == 1:
                canvas[..., 1:3] = canvas[..., :1]
            elif canvas.itemsize == 1:
                canvas[...] = cv2.cvtColor(homes[key], cv2.COLOR_RGB2RGBA)

    def _seeded_call(self, homes: Arrays, texts: dict[str, str], sample: int) -> object:
        seed_libraries(int(self.library_seeds[sample]))
        given = {key: home.copy() for key, home in homes.items()} | texts
        rng, params = generator(self.seeds, sample), copy.deepcopy(self.op.params)
        return plugins.LOADED[self.op.name](given, rng, **params)


def checked_text(given: object, key: str, where: str) -> str:
    data = given.encode(errors="backslashreplace") if isinstance(given, str) else None
    if data is None or len(data) > limits.TEXT_BYTES:
        raise LoaderError(f"{where} must return {printable(key)} as a string of at most 1 MiB.")
    return data.decode()


def custom(op: ops.Custom, plan: Planner, active: np.ndarray) -> None:
    seeds, library_seeds = plan.seeds(), plan.uniform(1)[0] * 2.0**32
    channels = plan.channels, plan.final_channels
    plan.end_geometry()
    plan.colour(active, PluginCall(active, op, *channels, seeds, library_seeds))
