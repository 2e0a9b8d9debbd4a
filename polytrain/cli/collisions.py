"""Finds installed packages that have overwritten each other's native libraries, which pip does without a word."""

import csv
import os
import re
from collections import defaultdict
from collections.abc import Iterable
from importlib.metadata import Distribution

_LIBRARY = re.compile(r"\.(so(\.\d+)*|dylib|dll|pyd)$")


def library_collisions(distributions: Iterable[Distribution]) -> dict[tuple[str, ...], list[str]]:
    """By the names of the packages, the libraries that they all install in one place with different contents."""
    owners: dict[tuple[str, str], dict[str, str]] = defaultdict(dict)
    for distribution in distributions:
        folder = os.path.realpath(str(distribution.locate_file("")))
        rows = csv.reader((distribution.read_text("RECORD") or "").splitlines())
        libraries = [row for row in rows if len(row) > 1 and _LIBRARY.search(row[0])]
        if libraries and (name := distribution.name):
            for path, digest, *_ in libraries:
                owners[folder, path][name] = digest or name
    collisions = defaultdict(list)
    for (_, path), digests in sorted(owners.items()):
        if len(set(digests.values())) > 1:
            collisions[tuple(sorted(digests))].append(path)
    return dict(collisions)
