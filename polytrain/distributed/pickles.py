"""Signs the pickles that carry what is not data. Reading a pickle runs code, so one is read only if it is trusted.

The key never crosses the network. It is in a variable, or else in a file that only the user can read.
"""

import hmac
import os
import pickle
import secrets
import tempfile
from contextlib import suppress

from polytrain.errors import PolytrainError, listing
from polytrain.storage.caches import cache_folder

KEY_VARIABLE = "POLYTRAIN_JOB_KEY"
_ADVICE = "numbers, text, NumPy arrays, and lists, tuples, sets, dicts and dataclasses of them"


def new_key() -> str:
    return secrets.token_hex(32)


def seal(objects: list[object]) -> tuple[bytes, str, str]:
    """The pickle, its signature, and the names of its classes."""
    kinds = listing(dict.fromkeys(type(value).__name__ for value in objects))
    try:
        content = pickle.dumps(objects, pickle.HIGHEST_PROTOCOL)
    except (pickle.PicklingError, AttributeError, TypeError) as error:
        raise PolytrainError(
            f"A metric's state, or another value, cannot be sent to the other replicas ({error}). Use {_ADVICE}."
        ) from None
    key = _key(create=True)
    return content, _signature(content, key) if key else "", kinds


def unseal(content: bytes, signature: str, kinds: str) -> list[object]:
    key = _key(create=False)
    if key is None or not hmac.compare_digest(signature.encode(), _signature(content, key).encode()):
        raise PolytrainError(
            f"Another replica sent a pickle, of {kinds!r}, that is not signed with this one's key, so it was not read. "
            f"Set {KEY_VARIABLE} to one secret on all hosts, or send only {_ADVICE}."
        )
    return pickle.loads(content)


def _signature(content: bytes, key: bytes) -> str:
    return hmac.new(key, content, "sha256").hexdigest()


def _key(*, create: bool) -> bytes | None:
    if given := os.environ.get(KEY_VARIABLE):
        return os.fsencode(given)
    if not (file := cache_folder("job-key")).is_absolute():  # the user has no home
        return None
    try:
        if create and not file.exists():
            file.parent.mkdir(parents=True, exist_ok=True)
            # Several processes may get here at once. The first link wins, and it is to a whole, private file.
            with tempfile.NamedTemporaryFile("w", dir=file.parent) as draft, suppress(FileExistsError):
                print(new_key(), file=draft, flush=True)
                os.link(draft.name, file)
        return file.read_bytes().strip() or None
    except OSError:  # there is no key yet
        return None
