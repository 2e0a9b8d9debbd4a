"""Notes what the readers made of each file, so that none is passed over without a word."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import TypedDict

from polytrain.errors import listing

_ABOUT = re.compile(r"(readme|licen[cs]e|citation|notice|requirements)\b", re.IGNORECASE)
_UNUSED = "the layout has no use for them"
_MOST_GROUPS = 10


class LeftOut(TypedDict):
    file: str
    files: int
    reason: str


class UsageReport(TypedDict, total=False):
    layout: str | None
    used: dict[str, Counter[str]]
    left_out: list[LeftOut]


class FileUsage:
    def __init__(self) -> None:
        self.layout: str | None = None
        self._roles: dict[str, str] = {}
        self._reasons: dict[str, str] = {}

    def use(self, role: str, paths: Iterable[object]) -> None:
        """Notes what files are used for, or folders whose samples all count."""
        for path in map(str, paths):
            self._roles[path] = role
            self._reasons.pop(path, None)  # another layout may have been tried first

    def leave_out(self, paths: Iterable[object], reason: str) -> None:
        self._reasons.update(dict.fromkeys(map(str, paths), reason))

    def report(self, root: Path, found: Iterable[tuple[str, list[str]]], media: tuple[str, ...]) -> UsageReport:
        """`found` has each folder below `root` with its files. A whole folder's role holds for the suffixes `media`."""
        used: dict[str, Counter[str]] = defaultdict(Counter)
        unused: dict[tuple[object, ...], LeftOut] = {}
        for folder, names in found:
            above = [folder, *map(str, Path(folder).parents)]
            shared_role = next(filter(None, map(self._roles.get, above)), None)
            shared_reason = next(filter(None, map(self._reasons.get, above)), _UNUSED)
            parts = Path(folder).relative_to(root).parts if Path(folder).is_relative_to(root) else (folder,)
            top = f"{'/'.join(parts[: 1 if shared_role else 2]) or '.'}/"
            for name in names:
                path, is_media = os.path.join(folder, name), name.lower().endswith(media)  # noqa: PTH118
                role = self._roles.get(path) or (is_media and shared_reason is _UNUSED and shared_role)
                if role and path not in self._reasons:
                    is_single = len(names) < 8 and len(parts) < 3 and not is_media
                    used[role]["/".join((*parts, name)) if is_single else top] += 1
                elif not _ABOUT.match(name):
                    reason = self._reasons.get(path, shared_reason)
                    first = LeftOut(file="/".join((*parts, name)), files=0, reason=reason)
                    unused.setdefault((parts[:2], Path(name).suffix.lower(), reason), first)["files"] += 1
        return {"layout": self.layout, "used": dict(used), "left_out": list(unused.values())}


def as_lines(report: UsageReport) -> list[str]:
    lines = [f"Layout: {report['layout']}"] if report.get("layout") else []
    for role, places in report.get("used", {}).items():
        named = [f"{place} ({count:,})" if place.endswith("/") else place for place, count in places.items()]
        lines.append(f"  {role}: {listing(named, 6)}")
    for group in (left_out := report.get("left_out", []))[:_MOST_GROUPS]:
        others = f" and {group['files'] - 1:,} more like it" if group["files"] > 1 else ""
        reason = group["reason"] if others else group["reason"].replace("them", "it")
        lines.append(f"  left out: {group['file']}{others}, as {reason}")
    if len(left_out) > _MOST_GROUPS:
        lines.append(f"  left out: {len(left_out) - _MOST_GROUPS} more groups of files")
    return lines
