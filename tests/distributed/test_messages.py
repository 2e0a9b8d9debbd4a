"""Values cross between replicas as data, and a pickle is read only where it is trusted."""

import pickle
import sys
import threading
import tracemalloc
from collections import Counter, OrderedDict, defaultdict, deque, namedtuple
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from fractions import Fraction
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest

from polytrain import PolytrainError
from polytrain.checkpoint.snapshot import Snapshot
from polytrain.distributed import messages, pickles
from polytrain.distributed.channel import Channel
from polytrain.errors import DamagedFile, RunFailed
from polytrain.utils.tree import Items

Pair = namedtuple("Pair", "first second")
calls = []


@dataclass
class Output(OrderedDict):
    """Both a dataclass and a dict, as the outputs of transformers are."""

    logits: object = None

    def __post_init__(self):
        calls.append("made")
        self["logits"] = self.logits

    def __setitem__(self, key, value):
        calls.append("set")
        super().__setitem__(key, value)


@dataclass(frozen=True, slots=True)
class Slotted:
    count: int
    names: list = field(default_factory=list)


class Tally:
    def __init__(self, count):
        self.count = count


LARGE = np.arange(messages.LARGE_BYTES, dtype=np.float32).reshape(512, -1)
DATA = [
    (None, True, 2**80, -0.0, float("inf"), "na\udcffme\n", complex("1+infj"), range(3), Path("a/b")),
    {"$array": ["array", 1], (1, "a"): b"\0\xff\0", 2.5: bytearray(b"ab"), frozenset({1}): {"x"}},
    [np.float16(1.5), np.int8(-3), np.bool_(True), np.uint64(2**64 - 1), np.str_(""), np.bytes_(b"a")],
    [np.array(3.0), np.zeros((0, 4)), np.array(["road", "büs"]), np.array([b"a", b"bc"]), np.array([1j])],
    [np.arange(3, dtype=">i4"), np.array(["2026-01-01"], "M8[D]"), np.ones(2, [("a", "i4"), ("b", "f8", 2)])],
    [np.array([["a", None], [b"b", 1]], object), np.arange(12).reshape(3, 4)[::-1, ::2]],
    [LARGE, LARGE.T, LARGE.tobytes()],
    [Pair(1, Pair([], ())), Slotted(1, ["a"]), Output(np.ones(2)), SimpleNamespace(a=1)],
    [Counter("aab"), OrderedDict(b=1, a=2), defaultdict(list, a=[1])],
    [DamagedFile("a.png", "cut short"), RunFailed("why"), Items([{"w": LARGE}])],
    Snapshot(3, {"w": {"$array": "w"}}, {"w": LARGE}, {}),
]


def assert_same(found, expected):
    assert type(found) is type(expected)
    if isinstance(expected, np.ndarray):
        np.testing.assert_array_equal(found, expected, strict=True)
        assert found.flags.writeable
    elif isinstance(expected, dict):
        assert_same(list(found.items()), list(expected.items()))
    elif isinstance(expected, (list, tuple)):
        for pair in zip(found, expected, strict=True):
            assert_same(*pair)
    elif not isinstance(expected, (Snapshot, Tally)):
        assert repr(found) == repr(expected)
    if hasattr(expected, "__dict__"):
        assert_same(vars(found), vars(expected))


class Threads(Channel):
    def __init__(self, rank, posts, barrier):
        self.rank, self.size, self._posts, self._barrier = rank, len(posts), posts, barrier

    def _exchange(self, post, read):
        self._posts[self.rank] = post
        self._barrier.wait()
        result = read(self._posts)
        self._barrier.wait()
        return result

    def _all_gather(self, row):
        return self._exchange(row, np.stack)

    def _broadcast(self, buffer, root):
        self._exchange(buffer, lambda posts: np.copyto(buffer, posts[root]))


def on_threads(call, values):
    posts, barrier = [None] * len(values), threading.Barrier(len(values), timeout=30)
    with ThreadPoolExecutor(len(values)) as pool:
        channels = [Threads(rank, posts, barrier) for rank in range(len(values))]
        return list(pool.map(call, channels, values))


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.delenv(pickles.KEY_VARIABLE, raising=False)
    return tmp_path


@pytest.mark.parametrize("value", DATA, ids=range(len(DATA)))
def test_data_arrives_as_a_pickle_would_bring_it_and_runs_no_code(value, home):
    calls.clear()
    with mock.patch.object(pickle, "loads", side_effect=AssertionError):
        gathered = on_threads(Channel.gather, [value, None, [value]])
        broadcast = on_threads(Channel.broadcast, [value, None])
    assert calls == [] and not list(home.iterdir())
    for found in gathered:
        assert_same(found, [value, None, [value]])
    assert_same(broadcast, [value, value])


def test_types_of_the_frameworks_arrays_are_data(home):
    value = [
        np.ones(3, pytest.importorskip("ml_dtypes").bfloat16),
        np.array(["a", "bc"], np.dtypes.StringDType()),
    ]
    assert_same(on_threads(Channel.broadcast, [value, None])[1], value)
    assert not list(home.iterdir())


def test_class_is_found_among_those_defined_and_never_imported():
    local = namedtuple("Local", "a")
    assert_same(messages.Incoming(messages.Outgoing(local(1)).body).value(), local(1))
    body = messages.Outgoing(Slotted(1)).body
    messages._sent_classes.clear()
    assert messages.Incoming(body).value() == Slotted(1)
    with pytest.raises(PolytrainError, match="at the top of this, and import"):
        messages.Incoming(body.replace(__name__.encode(), b"this")).value()
    assert "this" not in sys.modules
    with pytest.raises(ValueError, match="Tally does not cross as data"):
        messages.Incoming(body.replace(b"Slotted", b"Tally")).value()


def test_broadcast_holds_large_arrays_once_and_gather_gives_copies():
    arrays = {name: np.ones(5 * 2**20, np.float32) for name in "ab"}
    on_threads(Channel.broadcast, [{}, None])
    tracemalloc.start()
    try:
        found = on_threads(Channel.broadcast, [arrays, None])[1]
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 1.1 * 40 * 2**20
    assert_same(found, arrays)
    assert not np.shares_memory(on_threads(Channel.gather, [LARGE, None])[0][0], LARGE)


def test_other_objects_cross_as_a_signed_pickle_under_a_private_key(home):
    value = {"tally": Tally(LARGE), "others": [Fraction(1, 3), deque([1], 2), defaultdict(Fraction)]}
    assert_same(on_threads(Channel.gather, [None, value])[0], [None, value])
    assert [file.stat().st_mode & 0o777 for file in (home / "polytrain").iterdir()] == [0o600]
    value = []
    value.append(value)
    found = on_threads(Channel.broadcast, [value, None])[1]
    assert found[0] is found
    with pytest.raises(PolytrainError, match=r"cannot be sent.*lock"):
        messages.Outgoing([threading.Lock()])


@pytest.mark.parametrize("key", [None, "this host's"])
def test_pickle_under_another_key_is_never_read(key, monkeypatch):
    with mock.patch.dict("os.environ", {pickles.KEY_VARIABLE: "another host's"}):
        message = messages.Incoming(messages.Outgoing(Tally(3)).body)
    if key:
        monkeypatch.setenv(pickles.KEY_VARIABLE, key)
    with (
        mock.patch.object(pickle, "loads", side_effect=AssertionError),
        pytest.raises(PolytrainError, match=rf"Tally.*Set {pickles.KEY_VARIABLE}"),
    ):
        message.value()
