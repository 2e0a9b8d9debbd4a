"""Keeps one pytest process of the check to its deadline, and writes each result as it comes."""

import json
import sys
import time
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch  # noqa: F401  (in a rehearsal, this installs the simulator)

from benchmarks.gpu_check import opencv
from tests.support import simulated_cuda

NO_TIME = "no time was left"
# A module that is missing from one of these is a fault.
_OURS = ("polytrain", "tests", "benchmarks", "examples", "torch", "numpy")
_TEST_SECONDS = 5


def pytest_addoption(parser):
    parser.addoption("--stage", help="torch, tensorflow or benchmarks")
    parser.addoption("--deadline", type=float, help="in seconds since the epoch")
    parser.addoption("--results", type=Path, help="the file that gets a line of JSON for each event")


def pytest_configure(config):
    config.pluginmanager.register(_Stage(config.option))
    if not find_spec("cv2"):
        sys.modules["cv2"] = opencv


def _needs_tensorflow(item):
    """Those run in a process of their own, so that TensorFlow cannot take torch's memory."""
    cases = item.callspec.params.values() if hasattr(item, "callspec") else ()
    is_tf = any(isinstance(case, str) and case in ("tf", "mirrored", "multi-worker") for case in cases)
    may_start_it = "keras" in item.nodeid and find_spec("tensorflow") and not simulated_cuda.is_requested()
    return bool(is_tf or "tensorflow" in item.nodeid or may_start_it)


def _missing_package(error):
    while error is not None and not isinstance(error, ModuleNotFoundError):
        error = error.__cause__
    package = error and (error.name or "").partition(".")[0]
    return None if not package or package.partition("_")[0] in _OURS else package


class _Stage:
    def __init__(self, options):
        self._name, self._deadline, self._results = options.stage, options.deadline, options.results

    def _write(self, name, outcome, **facts):
        with self._results.open("a") as file:
            print(json.dumps({"stage": self._name, "name": name, "outcome": outcome, **facts}), file=file)

    @pytest.hookimpl(trylast=True)
    def pytest_collection_modifyitems(self, items):
        items[:] = [item for item in items if _needs_tensorflow(item) == (self._name == "tensorflow")]
        items.sort(key=lambda item: item.get_closest_marker("slow") is not None)
        for item in items:
            is_required = self._name != "benchmarks" or item.get_closest_marker("headline") is not None
            self._write(item.nodeid, "left out", required=is_required)

    @pytest.hookimpl(wrapper=True)
    def pytest_make_collect_report(self, collector):
        report = yield
        if report.failed and (package := _missing_package(report.call.excinfo.value)):
            report.outcome, report.longrepr = "skipped", (str(collector.path), 0, f"needs {package}")
        if not report.passed:
            self._write_report(report)
        return report

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_setup(self, item):
        marker = item.get_closest_marker("seconds")
        if time.time() + (marker.args[0] if marker else _TEST_SECONDS) > self._deadline:
            pytest.skip(NO_TIME)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(self, item, call):
        report = yield
        may_skip = item.get_closest_marker("headline") is None
        if report.failed and may_skip and (package := _missing_package(call.excinfo.value)):
            report.outcome, report.longrepr = "skipped", (str(item.path), 0, f"needs {package}")
        if report.when == "call" or not report.passed:
            self._write_report(report)
        return report

    def _write_report(self, report):
        if not report.skipped:
            self._write(report.nodeid, report.outcome, seconds=round(getattr(report, "duration", 0), 2))
        elif hasattr(report, "wasxfail") or NO_TIME not in (reason := report.longrepr[2]):
            reason = getattr(report, "wasxfail", None) or reason.removeprefix("Skipped: ")
            self._write(report.nodeid, "skipped", reason=reason)
        if report.failed:
            # pytest tells of it only at the end, which a process that is stopped does not reach.
            print(f"\n{report.nodeid} failed:\n{report.longreprtext}", file=sys.__stderr__, flush=True)
