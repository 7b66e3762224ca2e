"""The sizes of a unit of the block code. Importing it loads no compiler."""

UNIT_WIDTH, UNIT_HEIGHT = 32, 8
GREY_BYTES, COLOUR_BYTES = 144, 192
