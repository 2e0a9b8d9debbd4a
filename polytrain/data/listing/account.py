"""Notes what the readers made of each file, so that none is passed over without a word."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import Any

from polytrain.errors import listing

_ABOUT = re.compile(r"(readme|licen[cs]e|citation|notice|requirements)\b", re.IGNORECASE)
_UNUSED = "the layout has no use for them"


class Account:
    def __init__(self) -> None:
        self.layout: str | None = None
        self.roles: dict[str, str] = {}
        """By the path of a file, or of a folder whose samples all count, what it is used for."""
        self.reasons: dict[str, str] = {}
        """By the path of a file or a folder, why it is left out."""

    def report(
        self, root: Path, found: Iterable[tuple[str, list[str]]], media: tuple[str, ...]
    ) -> dict[str, Any]:
        """`found` has each folder below `root` with its files. A whole folder's role holds for the suffixes `media`."""
        used: dict[str, Counter[str]] = defaultdict(Counter)
        unused: dict[tuple[str, str, str], list[Any]] = {}
        for folder, names in found:
            above = [folder, *map(str, Path(folder).parents)]
            shared_role = next(filter(None, map(self.roles.get, above)), None)
            shared_reason = next(filter(None, map(self.reasons.get, above)), _UNUSED)
            parts = Path(folder).relative_to(root).parts if Path(folder).is_relative_to(root) else (folder,)
            for name in names:
                path = os.path.join(folder, name)  # noqa: PTH118
                role = self.roles.get(path) or (shared_role if name.lower().endswith(media) else None)
                if role and path not in self.reasons and (path in self.roles or shared_reason is _UNUSED):
                    is_single = len(names) < 8 and not name.lower().endswith(media) and path in self.roles
                    top = parts[: 1 if shared_role else 2]
                    used[role][
                        "/".join((*parts, name)) if is_single and len(parts) < 3 else f"{'/'.join(top) or '.'}/"
                    ] += 1
                elif not _ABOUT.match(name):
                    key = "/".join(parts[:2]), Path(name).suffix.lower(), self.reasons.get(path, shared_reason)
                    unused.setdefault(key, ["/".join((*parts, name)), 0])[1] += 1
        return {
            "layout": self.layout,
            "used": {role: dict(places) for role, places in used.items()},
            "left_out": [
                {"file": first, "files": count, "reason": reason}
                for (_, _, reason), (first, count) in unused.items()
            ],
        }


def as_lines(report: dict[str, Any], most: int = 10) -> list[str]:
    lines = [f"Layout: {report['layout']}"] if report.get("layout") else []
    for role, places in report.get("used", {}).items():
        named = [f"{place} ({count:,})" if place.endswith("/") else place for place, count in places.items()]
        lines.append(f"  {role}: {listing(named, 6)}")
    left_out = report.get("left_out", [])
    for own in left_out[:most]:
        others = f" and {own['files'] - 1:,} more like it" if own["files"] > 1 else ""
        lines.append(
            f"  left out: {own['file']}{others}, as {own['reason'].replace('them', 'them' if others else 'it')}"
        )
    return lines + (
        [f"  left out: {len(left_out) - most} more groups of files"] if len(left_out) > most else []
    )


_current: ContextVar[Account | None] = ContextVar("account", default=None)


@contextmanager
def keeping(account: Account | None) -> Iterator[None]:
    token = _current.set(account)
    try:
        yield
    finally:
        _current.reset(token)


def layout(name: str) -> None:
    if account := _current.get():
        account.layout = name


def use(role: str, paths: Iterable[object]) -> None:
    if account := _current.get():
        for path in map(str, paths):
            account.roles[path] = role
            # Another layout may have been tried first.
            account.reasons.pop(path, None)


def leave_out(paths: Iterable[object], reason: str) -> None:
    if account := _current.get():
        account.reasons.update(dict.fromkeys(map(str, paths), reason))
