"""The limits that client and server share. docs/reference.md lists them."""

LINE_BYTES = 1 << 20
FOLDER_DEPTH = 256
IMAGE_PIXELS = 200_000_000
IMAGE_VALUES = 4 * IMAGE_PIXELS
IMAGE_SIDE = 1_000_000
OUTPUT_SIDE = 8192
BATCH_BYTES = 2 << 30
OPS = 64
OP_DEPTH = 4
VIEWS = 32
STEPS_BYTES = 256 << 20
FIELDS = 256
BOXES = 10_000
POLYGON_POINTS = 100_000
BANDS = 256
TEXT_BYTES = 1 << 20
REQUEST_BYTES = 16 << 20
# A request spends 16 bytes on a sample.
BATCH_SAMPLES = REQUEST_BYTES // 32
PATHS_AT_ONCE = 1 << 14
CLIENTS = 256
SLOTS = 1024
# Batches that a trainer can hold as views of shared memory. Further ones are copies.
HELD_SLOTS = 3
# A server forgets a TCP client that asks for nothing in this time.
FORGET_SECONDS = 600.0
