"""Run a script in a fork of the test's process, which saves importing torch and torchvision."""

import gc
import multiprocessing
import os
import runpy
import sys
import tempfile


class Script:
    """`python FILE ARGUMENTS...`, started at once."""

    def __init__(self, file, *arguments, cwd=".", env=None):
        self._out = tempfile.TemporaryFile("w+")  # noqa: SIM115
        words = list(map(str, (file, *arguments)))
        fork = multiprocessing.get_context("fork")
        self._process = fork.Process(target=self._run, args=(words, cwd, env or {}))
        self._process.start()

    def _run(self, words, cwd, env):
        gc.freeze()
        os.chdir(cwd)
        os.environ.update(env)
        sys.argv, sys.stdout = words, self._out
        sys.path.insert(0, os.path.dirname(words[0]))
        runpy.run_path(words[0], run_name="__main__")

    def kill(self):
        self._process.kill()
        self._process.join()
        self._out.close()

    def output(self):
        """What it printed, once it has ended well."""
        with self._out:
            try:
                self._process.join(250)
                assert self._process.exitcode == 0
            finally:
                self._process.kill()
            self._out.seek(0)
            return self._out.read()
