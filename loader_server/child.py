"""MODULE ARGUMENTS...: run one of our modules as a child process.

If it runs out of a resource, even in an import, its exit status tells the parent which.
"""

import gc
import os
import runpy
import sys

from loader_client.protocol import shortages

if __name__ == "__main__":
    # Each library would start a thread for each core, which counts against the job's limits.
    for name in ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"):
        os.environ[name] = "1"
    del sys.argv[0]
    gc.disable()  # It would take a sixth of the imports' time. The module turns it on again.
    try:
        shortages.require(memory=shortages.IMPORT_BYTES)
        runpy.run_module(sys.argv[0], run_name="__main__")
    except Exception as error:
        if shortage := shortages.behind(error):
            os._exit(shortage.lacking)
        raise
