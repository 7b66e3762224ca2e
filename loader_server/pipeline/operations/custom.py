"""Hand one sample to a plugin's function, and take back what it made of it."""

import copy
import random
import sys
from dataclasses import dataclass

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
            channels = self.channels if key in outputs.inputs else self.target_channels
            homes[key] = canvas[..., :channels] if canvas.itemsize == 1 or channels == 1 else canvas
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
            else:
                homes[key][...] = _checked_array(value, homes[key], key, where)
        if bits is not None:
            bits[...] = np.packbits(homes[BOX_MASKS], axis=-1)
        for key in outputs.inputs if self.channels == 1 else ():
            canvases[key][..., 1:3] = canvases[key][..., :1]

    def _seeded_call(self, homes: Arrays, texts: dict[str, str], sample: int) -> object:
        seed_libraries(int(self.library_seeds[sample]))
        given = {key: home.copy() for key, home in homes.items()} | texts
        rng, params = generator(self.seeds, sample), copy.deepcopy(self.op.params)
        return plugins.LOADED[self.op.name](given, rng, **params)


def _checked_array(given: object, home: np.ndarray, key: str, where: str) -> np.ndarray:
    value, is_exact = np.asarray(given), home.dtype == np.uint8
    if value.shape != home.shape or not np.can_cast(
        value.dtype, home.dtype, "no" if is_exact else "same_kind"
    ):
        raise LoaderError(
            f"{where} returned {printable(key)} as {value.shape} {value.dtype}. It must stay "
            f"{home.shape} {home.dtype}."
        )
    return value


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
