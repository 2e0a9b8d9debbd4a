"""Fetches and unpacks public data sets. It is done by hand, as pooch cannot go on with a broken download."""

import hashlib
import tarfile
from collections.abc import Callable
from http.client import HTTPException
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple
from urllib.error import HTTPError
from urllib.request import Request, urlopen

from polytrain.errors import PolytrainError

MOST_MEMBERS, MOST_BYTES = 10**6, 2**36
_TIMEOUT, _TRIES, _CHUNK = 60, 3, 2**20

DownloadProgress = Callable[..., None]
"""Is told the bytes that are `completed`, and their `total`."""


class Archive(NamedTuple):
    url: str
    md5: str
    """As its makers' mirrors publish it."""
    folder: str
    """The one at its top."""


ARCHIVES = {
    "voc2012": Archive(
        "https://thor.robots.ox.ac.uk/pascal/VOC/voc2012/VOCtrainval_11-May-2012.tar",
        "6cd6e144f989b92b3379bac3b3de84fd",
        "VOCdevkit/VOC2012",
    ),
    "sbd": Archive(
        "https://www2.eecs.berkeley.edu/Research/Projects/CS/vision/grouping/semantic_contours/benchmark.tgz",
        "82b4d87ceb2ed10f6038a1cba92111cb",
        "benchmark_RELEASE",
    ),
}


def download(archive: Archive, folder: Path, progress: DownloadProgress) -> Path:
    """Goes on where an earlier call stopped. The data's folder appears whole or not at all."""
    if (target := folder / archive.folder).exists():
        return target
    if not archive.url.startswith(("http://", "https://")):
        raise PolytrainError(f"{archive.url} is no web address. Give one that starts with https://.")
    file = folder / f".{target.name}.polytrain-download"
    try:
        folder.mkdir(parents=True, exist_ok=True)
        if file.is_symlink():
            file.unlink()
        _fetch(archive.url, file, progress)
        with file.open("rb") as stream:
            found = hashlib.file_digest(stream, lambda: hashlib.md5(usedforsecurity=False)).hexdigest()
        if found != archive.md5.lower():
            file.unlink()
            raise PolytrainError(
                f"{archive.url} gave a file with the MD5 sum {found}, not {archive.md5}, so it was deleted. Try "
                "again, or name a mirror with --url."
            )
        _unpack(file, archive.folder, target)
        file.unlink()
    except OSError as error:
        raise PolytrainError(f"Cannot write to {folder}: {error.strerror}. Mend that, and try again.") from None
    return target


def _fetch(url: str, file: Path, progress: DownloadProgress) -> None:
    failures = 0
    while True:
        before = file.stat().st_size if file.exists() else 0
        try:
            return _fetch_from(before, url, file, progress)
        except (OSError, HTTPException) as error:
            if isinstance(error, HTTPError) and error.code == 416:
                return None  # all of it is there
            failures = 0 if file.exists() and file.stat().st_size > before else failures + 1
            if failures == _TRIES or (isinstance(error, HTTPError) and error.code < 500):
                raise PolytrainError(
                    f"Cannot fetch {url}: {error}. Run this again to go on from here, or name a mirror with --url."
                ) from None


def _fetch_from(start: int, url: str, file: Path, progress: DownloadProgress) -> None:
    request = Request(url, headers={"Range": f"bytes={start}-"} if start else {})
    with urlopen(request, timeout=_TIMEOUT) as response:
        done, length = start if response.status == 206 else 0, response.headers.get("Content-Length")
        total = None if length is None else done + int(length)
        with file.open("ab" if done else "wb") as stream:
            while chunk := response.read(_CHUNK):
                progress(completed=(done := done + stream.write(chunk)), total=total)
    if total is not None and done < total:
        raise ConnectionError(f"the connection ended after {done:,} of {total:,} bytes")


def _unpack(file: Path, inner: str, target: Path) -> None:
    try:
        with TemporaryDirectory(prefix=".unpacking-", dir=file.parent) as scratch, tarfile.open(file) as tar:
            size = 0
            for count, member in enumerate(tar):
                if count > MOST_MEMBERS or (size := size + member.size) > MOST_BYTES:
                    raise tarfile.TarError(f"it has over {MOST_MEMBERS:,} files or {MOST_BYTES >> 30} GB")
                tar.extract(member, scratch, filter="data")
            if not Path(scratch, inner).is_dir():
                raise tarfile.TarError(f"it holds no {inner}")
            target.parent.mkdir(exist_ok=True)
            Path(scratch, inner).rename(target)
    except (tarfile.TarError, EOFError) as error:
        raise PolytrainError(f"{file} was not unpacked: {error}. Delete it, and try another --url.") from None
