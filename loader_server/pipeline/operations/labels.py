"""Ops that give labels their last form. They run last, wherever they are written."""

from dataclasses import dataclass

import numpy as np
from msgspec.structs import replace

from loader_client import ops
from loader_client.ops.box_forms import BoxForm
from loader_client.protocol.fields import BOXES, Field
from loader_server.fields.points import LABELLED
from loader_server.fields.table import IMAGE_SIZE
from loader_server.pipeline.plan import Outputs
from loader_server.pipeline.planner import Planner


def one_hot(classes: np.ndarray, out: np.ndarray) -> None:
    """`[B, ...]` class numbers as `[B, classes, ...]` floats."""
    numbers = np.arange(out.shape[1]).reshape(-1, *[1] * (classes.ndim - 1))
    np.equal(classes[:, None], numbers, out=out, casting="unsafe")


@dataclass(frozen=True)
class SplitMask:
    def apply(self, outputs: Outputs) -> None:
        if "mask" in outputs.final:
            one_hot(outputs.work["mask"], outputs.final["mask"])


def one_hot_mask(op: ops.OneHotMask, plan: Planner, active: np.ndarray) -> None:
    plan.label_steps.append(SplitMask())


def one_hot_field(op: ops.OneHotMask, mask: Field) -> list[Field]:
    return [replace(mask, dtype="float32", shape=(op.num_classes, *mask.shape))]


@dataclass(frozen=True)
class ToFractions:
    def apply(self, outputs: Outputs) -> None:
        points, size = outputs.work["landmarks"], np.array(outputs.size, np.float32)
        points[:] = (points + 0.5) / size * outputs.work[LABELLED][..., None]


def normalize_landmarks(op: ops.NormalizeLandmarks, plan: Planner, active: np.ndarray) -> None:
    plan.label_steps.append(ToFractions())


@dataclass(frozen=True)
class ReformBoxes:
    form: BoxForm

    def apply(self, outputs: Outputs) -> None:
        unpadded = outputs.work.get(IMAGE_SIZE.name)
        sizes = np.array(outputs.size if unpadded is None else unpadded[:, ::-1], np.float32)
        for key in outputs.work.keys() & {"box", BOXES}:
            boxes = outputs.work[key]
            self.form.apply(boxes[:, None] if boxes.ndim == 2 else boxes, sizes.reshape(-1, 1, 2))


def reform_boxes(
    op: ops.ConvertBoundingBoxFormat | ops.NormalizeBoxes, plan: Planner, active: np.ndarray
) -> None:
    """All of these ops make one step."""
    earlier = [step for step in plan.label_steps if isinstance(step, ReformBoxes)]
    form = earlier[0].form if earlier else BoxForm()
    plan.label_steps = [step for step in plan.label_steps if step not in earlier]
    plan.label_steps.append(ReformBoxes(form.after(op)))
