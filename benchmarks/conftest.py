"""`pytest benchmarks/ --benchmark` prints a table of ratios to peers. No benchmark asserts a time."""

import json
import os
import platform
from pathlib import Path

import pytest

from benchmarks.report import as_markdown
from benchmarks.timing import Comparison
from tests.support import simulated_cuda

_ROWS = pytest.StashKey[list]()


def pytest_addoption(parser):
    parser.addoption("--benchmark", action="store_true", help="run the benchmarks")
    parser.addoption("--benchmark-json", metavar="FILE", help="save their table as JSON")


def pytest_configure(config):
    config.stash[_ROWS] = []
    config.addinivalue_line("markers", "seconds(n): scripts/gpu-check starts it only if that much time is left")
    config.addinivalue_line("markers", "headline: scripts/gpu-check fails if no time is left for it")


@pytest.fixture(autouse=True)
def _only_on_request(request):
    if not request.config.getoption("--benchmark", default=False):
        pytest.skip("benchmarks run only with --benchmark")


@pytest.fixture
def record(request):
    def add(work: str, peer: str, comparison: Comparison, target: float | None = None, unit: str = "ms"):
        """Times are given in seconds, and kept in milliseconds."""
        if simulated_cuda.is_requested():
            work, target = f"MEANINGLESS (simulated): {work}", None
        if unit == "ms":
            comparison = comparison._replace(ours=1e3 * comparison.ours, theirs=1e3 * comparison.theirs)
        request.config.stash[_ROWS].append(
            {"work": work, "peer": peer, **comparison._asdict(), "target": target, "unit": unit}
        )
        # A run that is cut short keeps what it has measured.
        if path := request.config.getoption("--benchmark-json"):
            machine = {"platform": platform.platform(), "cores": os.cpu_count()}
            Path(path).write_text(
                json.dumps({"machine": machine, "rows": request.config.stash[_ROWS]}, indent=1)
            )

    return add


def pytest_terminal_summary(terminalreporter, config):
    if not (rows := config.stash.get(_ROWS, None)):
        return
    terminalreporter.section("polytrain's cost over the peer's: median and quartiles of interleaved rounds")
    terminalreporter.write_line(as_markdown(rows))
