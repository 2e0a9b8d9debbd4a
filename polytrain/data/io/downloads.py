"""Fetches and unpacks public data sets."""

import hashlib
import shutil
import tarfile
import tempfile
from collections.abc import Callable
from http.client import HTTPException
from pathlib import Path
from typing import NamedTuple
from urllib.error import HTTPError
from urllib.request import Request, urlopen

from polytrain.errors import PolytrainError

MOST_MEMBERS, MOST_UNPACKED_BYTES = 10**6, 2**36
_TIMEOUT, _TRIES, _CHUNK = 60, 3, 2**20

Progress = Callable[[int, int | None], None]
"""Is told the bytes that are there, and their total."""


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


def download(archive: Archive, folder: Path, progress: Progress) -> Path:
    """Goes on where an earlier call stopped. The data's folder appears whole or not at all."""
    if (target := folder / archive.folder).exists():
        return target
    if not archive.url.startswith(("http://", "https://")):
        raise PolytrainError(f"{archive.url} is no web address. Give one that starts with https://.")
    file = folder / f"{target.name}.part"
    # While it is there, the file is a download of ours. Afterwards its checksum tells.
    marker = folder / f".{file.name}.polytrain"
    try:
        folder.mkdir(parents=True, exist_ok=True)
        if file.is_symlink() or (file.exists() and not marker.exists()):
            if _md5(file) != archive.md5.lower():
                raise PolytrainError(
                    f"{file} would be replaced, and is not known as a part of this download. Delete it or move it away."
                )
        else:
            marker.touch()
            _fetch(archive.url, file, progress)
            if (found := _md5(file)) != archive.md5.lower():
                file.unlink()
                marker.unlink()
                raise PolytrainError(
                    f"{archive.url} gave a file with the MD5 sum {found}, not {archive.md5}, so it was deleted. Try "
                    "again, or name a mirror with --url."
                )
            marker.unlink()
        _unpack(file, archive.folder, target)
    except OSError as error:
        raise PolytrainError(
            f"Cannot write to {folder}: {error.strerror}. Mend that, and run this again."
        ) from None
    file.unlink()
    return target


def _md5(file: Path) -> str:
    with file.open("rb") as stream:
        return hashlib.file_digest(stream, lambda: hashlib.md5(usedforsecurity=False)).hexdigest()


def _fetch(url: str, file: Path, progress: Progress) -> None:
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


def _fetch_from(start: int, url: str, file: Path, progress: Progress) -> None:
    with urlopen(
        Request(url, headers={"Range": f"bytes={start}-"} if start else {}), timeout=_TIMEOUT
    ) as response:
        done, length = start if response.status == 206 else 0, response.headers.get("Content-Length")
        total = None if length is None else done + int(length)
        with file.open("ab" if done else "wb") as stream:
            while chunk := response.read(_CHUNK):
                progress(done := done + stream.write(chunk), total)
    if total is not None and done < total:
        raise ConnectionError(f"the connection ended after {done:,} of {total:,} bytes")


def _unpack(file: Path, inner: str, target: Path) -> None:
    scratch, size = Path(tempfile.mkdtemp(prefix=".unpacking-", dir=file.parent)), 0
    try:
        with tarfile.open(file) as archive:
            for count, member in enumerate(archive):
                if count > MOST_MEMBERS or (size := size + member.size) > MOST_UNPACKED_BYTES:
                    raise tarfile.TarError(
                        f"it holds over {MOST_MEMBERS:,} files or {MOST_UNPACKED_BYTES >> 30} GB"
                    )
                archive.extract(member, scratch, filter="data")
        if not (scratch / inner).is_dir():
            raise tarfile.TarError(f"it holds no {inner}")
        target.parent.mkdir(exist_ok=True)
        (scratch / inner).rename(target)
    except (tarfile.TarError, EOFError) as error:
        raise PolytrainError(
            f"{file} was not unpacked: {error}. Delete it, and name another mirror with --url."
        ) from None
    finally:
        shutil.rmtree(scratch, ignore_errors=True)
