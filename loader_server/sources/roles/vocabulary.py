"""The words that call a column, a folder or a file an image, a mask or a target.

The sets have them as `column_names.words` spells them, so `masks` and `seg` are `mask`.
"""

import re

MASK_WORDS = frozenset(("mask", "label", "truth", "trimap", "matte"))
TARGET_WORDS = frozenset(("target", "output", "clean", "sharp", "hr", "hq", "high"))
INPUT_WORDS = frozenset(
    ("input", "inputs", "noisy", "blur", "blurry", "blurred", "degraded", "hazy", "lr", "lq", "low")
)
# These say no more than that the files are images.
PLAIN_WORDS = frozenset(("image", "jpeg", "data", "rgb"))
IMAGE_WORDS = PLAIN_WORDS | INPUT_WORDS | {"raw", "original"}
FILE_WORDS = MASK_WORDS | TARGET_WORDS | INPUT_WORDS | {"image"}

# The end of a file's name, as in `7_mask`.
MASK_ENDING = re.compile(r"[-_. ](mask|seg|segmentation|gt|label|depth)$", re.IGNORECASE)
# Anywhere in a name. Unlike `sharp` or `clean`, these hardly name a class.
MASK_HINT = re.compile(
    r"masks?|annot\w*|(ground ?)?truths?|segmentations?|trimaps?"
    r"|\b(manual|labels?|gt|anns?|seg|depths?|hr|hq)\b"
)
# A whole name. Unlike `mask` or `target`, these are hardly those of a class.
LABEL_FOLDER = re.compile(r"labels?|depths?|gt|groundtruths?|annotations?")
