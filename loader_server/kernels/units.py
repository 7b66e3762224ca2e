"""Where the parts of the block code lie in a unit. Importing it loads no compiler."""

UNIT_WIDTH, UNIT_HEIGHT = 32, 8
LUMA_ENDS, CHROMA_ENDS, CHROMA_STEPS = 128, 144, 160
GREY_BYTES, COLOUR_BYTES = 144, 192
