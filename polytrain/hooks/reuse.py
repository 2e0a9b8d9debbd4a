"""Gives each Trainer its own state of a hook that several of them use."""

import copy
import weakref
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from polytrain.hooks.base import Hook


@dataclass
class _Uses:
    fresh: Any
    trainer: weakref.ref[Any]
    """The one whose state the hook has now."""
    set_aside: weakref.WeakKeyDictionary[Any, Any] = field(default_factory=weakref.WeakKeyDictionary)


# Kept here, as a hook may be pickled, or may give all its attributes as its state.
_uses: dict[int, _Uses] = {}


def claim(trainer: Any, hooks: Iterable[Hook]) -> None:
    """Put each hook where `trainer` left it, or as it was first given."""
    for hook in hooks:
        if (uses := _uses.get(id(hook))) is None:
            weakref.finalize(hook, _uses.pop, id(hook), None)
            _uses[id(hook)] = uses = _Uses(None, weakref.ref(trainer))
            # One that makes its state in on_start has none yet, and starts afresh by itself.
            with suppress(Exception):
                uses.fresh = copy.deepcopy(hook.state_dict())
        elif uses.fresh and (last := uses.trainer()) is not trainer:
            if last is not None:
                uses.set_aside[last] = copy.deepcopy(hook.state_dict())
            hook.load_state_dict(copy.deepcopy(uses.set_aside.pop(trainer, uses.fresh)))
            uses.trainer = weakref.ref(trainer)
