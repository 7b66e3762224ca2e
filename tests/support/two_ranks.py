"""All runs on two ranks, under torchrun: two_ranks.py ADDRESS FOLDER."""

import gc
import importlib
import sys

gc.disable()  # The collector would walk the libraries again and again while they load.
integrations = importlib.import_module("tests.support.integrations")
importlib.import_module("lightning")
gc.freeze()
gc.enable()
importlib.import_module("tests.support.trainers")  # Its first run needs no process group to exist.
integrations.save_runs(sys.argv[2])
