"""`pytest benchmarks/ --benchmark` prints a table of ratios to peers. No benchmark asserts a time."""

import json
import os
import platform
from pathlib import Path

import pytest

from benchmarks.timing import Comparison

_ROWS = pytest.StashKey[list]()


def pytest_addoption(parser):
    parser.addoption("--benchmark", action="store_true", help="run the benchmarks")
    parser.addoption("--benchmark-json", metavar="FILE", help="save their table as JSON")


def pytest_configure(config):
    config.stash[_ROWS] = []


@pytest.fixture(autouse=True)
def _only_on_request(request):
    if not request.config.getoption("--benchmark", default=False):
        pytest.skip("benchmarks run only with --benchmark")


@pytest.fixture
def record(request):
    def add(work: str, peer: str, comparison: Comparison, target: float | None = None):
        request.config.stash[_ROWS].append(
            {"work": work, "peer": peer, **comparison._asdict(), "target": target}
        )

    return add


def pytest_terminal_summary(terminalreporter, config):
    if not (rows := config.stash.get(_ROWS, None)):
        return
    write = terminalreporter.write_line
    terminalreporter.section("polytrain's time over the peer's: median and quartiles of interleaved rounds")
    write(f"{'work':<32}{'peer':<34}{'ours ms':>9}{'peer ms':>9}{'ratio':>7}  quartiles  target")
    for row in rows:
        verdict = (
            ""
            if row["target"] is None
            else f"{row['target']:.2f} {'met' if row['ratio'] <= row['target'] else 'MISSED'}"
        )
        times = f"{1e3 * row['seconds']:>9.3f}{1e3 * row['peer_seconds']:>9.3f}"
        write(
            f"{row['work']:<32}{row['peer']:<34}{times}{row['ratio']:>7.2f}  {row['low']:.2f}-{row['high']:.2f}  {verdict}"
        )
    if path := config.getoption("--benchmark-json"):
        machine = {"platform": platform.platform(), "cores": os.cpu_count()}
        Path(path).write_text(json.dumps({"machine": machine, "rows": rows}, indent=1))
