"""The ops that a `ZmqDataset` sends to its server. Each is plain data: see docs/reference.md.

`contract` and `converted` are what the server knows beside these. The other modules are private.
"""

from loader_client.ops._base import BY_NAME
from loader_client.ops._base import Op as Op
from loader_client.ops._colour import AutoAugment as AutoAugment
from loader_client.ops._colour import ColorJitter as ColorJitter
from loader_client.ops._colour import GaussianBlur as GaussianBlur
from loader_client.ops._colour import Grayscale as Grayscale
from loader_client.ops._colour import RandAugment as RandAugment
from loader_client.ops._colour import RandomAdjustSharpness as RandomAdjustSharpness
from loader_client.ops._colour import RandomAutocontrast as RandomAutocontrast
from loader_client.ops._colour import RandomEqualize as RandomEqualize
from loader_client.ops._colour import RandomErasing as RandomErasing
from loader_client.ops._colour import RandomGrayscale as RandomGrayscale
from loader_client.ops._colour import RandomInvert as RandomInvert
from loader_client.ops._colour import RandomPosterize as RandomPosterize
from loader_client.ops._colour import RandomSolarize as RandomSolarize
from loader_client.ops._colour import ToBGR as ToBGR
from loader_client.ops._colour import TrivialAugmentWide as TrivialAugmentWide
from loader_client.ops._detection import ConvertBoundingBoxFormat as ConvertBoundingBoxFormat
from loader_client.ops._detection import InstanceMasks as InstanceMasks
from loader_client.ops._detection import Mosaic as Mosaic
from loader_client.ops._detection import NormalizeBoxes as NormalizeBoxes
from loader_client.ops._detection import PadToBatch as PadToBatch
from loader_client.ops._detection import RandomHSV as RandomHSV
from loader_client.ops._detection import RandomIoUCrop as RandomIoUCrop
from loader_client.ops._detection import RandomPhotometricDistort as RandomPhotometricDistort
from loader_client.ops._detection import RandomShortestSize as RandomShortestSize
from loader_client.ops._detection import RandomZoomOut as RandomZoomOut
from loader_client.ops._detection import SanitizeBoundingBoxes as SanitizeBoundingBoxes
from loader_client.ops._detection import ScaleJitter as ScaleJitter
from loader_client.ops._geometry import AlignToLandmarks as AlignToLandmarks
from loader_client.ops._geometry import CenterCrop as CenterCrop
from loader_client.ops._geometry import CropToBox as CropToBox
from loader_client.ops._geometry import CropToLandmarks as CropToLandmarks
from loader_client.ops._geometry import Letterbox as Letterbox
from loader_client.ops._geometry import Pad as Pad
from loader_client.ops._geometry import RandomAffine as RandomAffine
from loader_client.ops._geometry import RandomCrop as RandomCrop
from loader_client.ops._geometry import RandomHorizontalFlip as RandomHorizontalFlip
from loader_client.ops._geometry import RandomResize as RandomResize
from loader_client.ops._geometry import RandomResizedCrop as RandomResizedCrop
from loader_client.ops._geometry import RandomRotation as RandomRotation
from loader_client.ops._geometry import RandomVerticalFlip as RandomVerticalFlip
from loader_client.ops._geometry import Resize as Resize
from loader_client.ops._nesting import Custom as Custom
from loader_client.ops._nesting import Python as Python
from loader_client.ops._nesting import RandomApply as RandomApply
from loader_client.ops._nesting import RandomChoice as RandomChoice
from loader_client.ops._nesting import Views as Views
from loader_client.ops._output import CutMix as CutMix
from loader_client.ops._output import Heatmaps as Heatmaps
from loader_client.ops._output import MixUp as MixUp
from loader_client.ops._output import Normalize as Normalize
from loader_client.ops._output import NormalizeLandmarks as NormalizeLandmarks
from loader_client.ops._output import OneHotMask as OneHotMask

__all__ = sorted([*BY_NAME, "Op", "Python"])
