"""New processes that start quickly: each is forked from a server that has imported the frameworks and run nothing."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor

from polytrain import backends

CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload(
    [
        *(f"polytrain_{name}.strategies" for name in backends.installed()),
        "matplotlib.backends.backend_agg",
        "matplotlib.figure",
        "tests.support.models",
    ]
)


def in_new_process(function, *arguments, **options):
    with ProcessPoolExecutor(1, CONTEXT) as pool:
        return pool.submit(function, *arguments, **options).result()
