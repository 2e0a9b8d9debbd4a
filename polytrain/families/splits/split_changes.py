"""Puts today's samples on the sides that an earlier run gave them, and says what has changed."""

from collections import defaultdict
from collections.abc import Sequence

from polytrain.errors import listing
from polytrain.families.splits.split_record import SIDES, SplitEntry, SplitRecord, match

Sides = dict[str, list[int]]
"""The indices of each split's samples among today's."""

_WORDS = {"train": "training", "val": "validation"}
_MOST_NAMES_ALIKE = 0.9


class SplitComparison:
    """`now` has each sample on the side where the files, or a split made afresh, put it."""

    def __init__(self, record: SplitRecord, now: Sequence[SplitEntry], is_made: bool) -> None:
        self.record, self.now, self.is_made = record, now, is_made
        self._recorded = list(record.entries)
        self._earlier = [*self._recorded, *record.absent]
        self._matches = match(record, now)
        self._contents = {side: record.contents(side) for side in SIDES}

    def _was(self, number: int) -> SplitEntry | None:
        return self._earlier[self._matches[number]] if number in self._matches else None

    def _is_unchanged(self, number: int) -> bool:
        return (was := self._was(number)) is not None and was.content in (None, self.now[number].content)

    def is_same_data(self, sides: Sequence[str], has_same_root: bool) -> bool:
        """Elsewhere, most recorded samples must be there. Names alone count if nearly all fit, as in a resized copy."""
        wanted = {index for index, entry in enumerate(self._recorded) if entry.side in sides}
        found = [number for number, index in self._matches.items() if index in wanted]
        return bool(found) and (
            has_same_root
            or 2 * sum(map(self._is_unchanged, found)) >= len(wanted)
            or len(self._matches) >= _MOST_NAMES_ALIKE * max(len(self.now), len(self._recorded))
        )

    def unlisted(self) -> list[str]:
        """The samples that must be among today's, and are not."""
        found = {self._earlier[index].name for index in self._matches.values()}
        return [name for name in self.record.on_disk if name not in found]

    def _sides_of_groups(self, known: Sequence[int]) -> dict[str | None, str]:
        """For the patients, videos or originals whose files were kept on one side."""
        sides = defaultdict(set)
        for number in known if self.is_made else ():
            sides[self.now[number].group].add(self._earlier[self._matches[number]].side)
        return {group: found.pop() for group, found in sides.items() if len(found) == 1}

    def as_recorded(self) -> Sides:
        """Each known sample on its side and in its order. A new one may train, unless it could be validation's."""
        sides: Sides = {"train": [], "val": []}
        contents = {side: set(digests) for side, digests in self._contents.items()}
        for number in sorted(self._matches, key=self._matches.__getitem__):
            side, content = self._earlier[self._matches[number]].side, self.now[number].content
            if self._is_unchanged(number) or content not in contents["val" if side == "train" else "train"]:
                sides[side].append(number)
                contents[side] |= {content} - {None}
        groups = self._sides_of_groups(list(self._matches))
        new = [number for number in range(len(self.now)) if number not in self._matches]
        if not self.is_made and all(entry.side == "train" for entry in self._earlier):
            # The run began without its validation files.
            sides["val"] += [number for number in new if self.now[number].side == "val"]
        if any(entry.side == "val" and entry.content is None for entry in self.absent(sides)):
            # Any new name may be that of the validation sample that is missing.
            return sides
        sides["train"] += [
            number
            for number in new
            if (self.is_made or self.now[number].side == "train")
            and self.now[number].content not in contents["val"]
            and groups.get(self.now[number].group) != "val"
        ]
        return sides

    def as_they_are(self, holds_validation: bool) -> Sides:
        """Today's split, except that nothing validates which was trained on."""
        sides: Sides = {"train": [], "val": []}
        known = dict.fromkeys(filter(self._is_unchanged, self._matches))
        groups = self._sides_of_groups(list(known))
        for number, entry in enumerate(self.now):
            if number in known:
                was: str | None = self._earlier[self._matches[number]].side
            else:
                was = "train" if entry.content in self._contents["train"] else groups.get(entry.group)
            sides[was if was == "train" or (was and holds_validation) else entry.side].append(number)
        return sides

    def absent(self, sides: Sides) -> list[SplitEntry]:
        """The recorded samples that `sides` lack, or whose files now hold something else."""
        used = {self._matches[at] for side in SIDES for at in sides[side] if self._is_unchanged(at)}
        return [entry for index, entry in enumerate(self._earlier) if index not in used]

    def changes(self, sides: Sides, trains: bool) -> list[str]:
        """A sentence for each kind of change. `sides` are `as_recorded`."""
        found: dict[str, list[str]] = defaultdict(list)
        used = {number: side for side in SIDES for number in sides[side]}
        present = {self._matches.get(number) for number in used}
        for index, entry in enumerate(self._recorded):
            if index not in present:
                found[f"Gone from {_WORDS[entry.side]}"].append(entry.name)
        for number, entry in enumerate(self.now):
            if number not in used or (was := self._was(number)) is None:
                use = f"added to {_WORDS[used[number]]}" if trains and number in used else "left out"
                found[f"New, and {use}"].append(entry.name)
                continue
            if self._matches[number] >= len(self._recorded):
                found[f"Back in {_WORDS[was.side]}"].append(entry.name)
            if was.label not in (None, entry.label):
                found["Relabelled"].append(" as ".join(dict.fromkeys((was.name, entry.name))))
            elif was.name != entry.name:
                found["Renamed or moved"].append(f"{was.name} to {entry.name}")
            elif not self._is_unchanged(number):
                found["Changed in content"].append(entry.name)
            elif was.side != entry.side and not self.is_made:
                found[f"Now listed for {_WORDS[entry.side]}, but kept in {_WORDS[was.side]}"].append(entry.name)
        return [f"{kind}: {len(names)} ({listing(names, 3)})." for kind, names in found.items()]
