"""New processes that start quickly: each is forked from a server that has imported the frameworks and run nothing."""

import io
import multiprocessing
import os
import runpy
import sys
from concurrent.futures import ProcessPoolExecutor
from contextlib import redirect_stdout
from multiprocessing import forkserver
from multiprocessing.context import ForkServerProcess
from types import SimpleNamespace
from unittest import mock

from polytrain.distributed import launcher

CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload(["tests.support.preloaded"])


def in_new_process(function, *arguments, **options):
    with ProcessPoolExecutor(1, CONTEXT) as pool:
        return pool.submit(function, *arguments, **options).result()


def in_fresh_interpreter(function, *arguments):
    """Slower, for what a library reads from the environment as it is loaded."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def _run_script(path, folder):
    os.chdir(folder)
    sys.argv = [str(path)]
    with redirect_stdout(printed := io.StringIO()):
        runpy.run_path(str(path), run_name="__main__")
    return printed.getvalue()


def output_of_script(path, folder):
    """Runs a script in `folder`."""
    return in_new_process(_run_script, path, folder)


class _WithEnvironment(ForkServerProcess):
    """Has its parent's variables, as a spawned process does, in place of the server's."""

    def start(self):
        self.variables = dict(os.environ)
        super().start()

    def run(self):
        os.environ.clear()
        os.environ.update(self.variables)
        super().run()


def launch_forked(function, *arguments, nproc):
    """`polytrain.launch`, with forked processes. One process is a new one too."""
    if nproc == 1:
        return in_new_process(function, *arguments)
    # A server that started inside `launch` would hand a replica's rank to every later process.
    forkserver.ensure_running()
    context = SimpleNamespace(Pipe=CONTEXT.Pipe, Process=_WithEnvironment)
    with mock.patch.object(launcher, "multiprocessing", SimpleNamespace(get_context=lambda method: context)):
        return launcher.launch(function, *arguments, nproc=nproc)
