"""Gives one of pyarrow's file systems, which Ray uses, the interface of fsspec."""

from fsspec.implementations.arrow import ArrowFSWrapper


class ArrowFileSystem(ArrowFSWrapper):
    cachable, root_marker = False, ""

    @classmethod
    def _strip_protocol(cls, path: str) -> str:
        """All that follows the scheme is pyarrow's path. fsspec would take its first part for a host."""
        return path.rpartition("://")[2]

    def cat_file(self, path: str, start: int | None = None, end: int | None = None, **options: object) -> bytes:
        return super().cat_file(path, start, end, seekable=True, **options)

    def mv(self, source: str, target: str, **options: object) -> None:
        try:
            super().mv(source, target)
        except NotImplementedError:  # Azure's plain containers cannot rename
            self.fs.copy_file(source, target)
            self.rm_file(source)
