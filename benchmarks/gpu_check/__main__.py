import argparse
import json
import os
import re
import signal
import subprocess
import sys
import threading
import time
from collections import Counter
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path

from benchmarks.report import as_markdown
from tests.support import simulated_cuda

REPOSITORY = Path(__file__).resolve().parents[2]
NEEDED = ("torch", "numpy", "pytest", "pytest_timeout", "hypothesis")
NEEDED += ("pydantic", "PIL", "yaml", "safetensors", "hotcoco")
# By when the tests must end, as a share of the time. The rest is enough for the first benchmarks.
TESTS_END = 0.85
_USES_A_GPU = re.compile(r"mark\.gpu\b|[(,]\s*(gpu|simulator|graph_device)[,)]")
_PROBE = "import torch; print(f'torch {torch.__version__} on {torch.cuda.get_device_name()}')"


class Check:
    def __init__(self, folder, environment):
        folder.mkdir(parents=True, exist_ok=True)
        self.log, self.results, self.table = (
            folder / name for name in ("log.txt", "results.jsonl", "table.json")
        )
        self.table.unlink(missing_ok=True)
        self.log.write_text("")
        self.results.write_text("")
        self._environment, self._broken = environment, []

    def say(self, text, end="\n"):
        print(text, end=end, flush=True)
        with self.log.open("a") as file:
            print(text, end=end, file=file)

    def run(self, stage, deadline, *arguments):
        self.say(f"\nThe stage {stage!r} has {deadline - time.time():.0f} seconds.")
        options = [f"--stage={stage}", f"--deadline={deadline}", f"--results={self.results}"]
        # A real driver has warnings that the simulator lacks, and one of them must not hide a result.
        options += ["-W", "default"]
        plugins = ["-p", "benchmarks.gpu_check.plugin", "-p", "no:cacheprovider"]
        process = subprocess.Popen(
            [
                sys.executable,
                "-m",
                "pytest",
                "-v",
                "--no-summary",
                "--tb=short",
                *plugins,
                *options,
                *arguments,
            ],
            cwd=REPOSITORY,
            env=self._environment,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
            start_new_session=True,
        )
        copier = threading.Thread(target=lambda: [self.say(line, "") for line in process.stdout], daemon=True)
        copier.start()
        try:
            # 1 is for a failed test, which the results show, and 5 for none at all.
            status = process.wait(max(deadline - time.time(), 0))
            is_told = status == 1 and any(result["outcome"] == "failed" for result in self._read(stage))
            if status not in (0, 5) and not is_told:
                self._broken.append(f"The stage {stage!r} ended with status {status}.")
        except subprocess.TimeoutExpired:
            self.say(f"\nThe stage {stage!r} was stopped at its deadline.")
            if not self._read(stage):
                self._broken.append(f"The stage {stage!r} had no time to start.")
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            copier.join(2)

    def _read(self, stage=None):
        """Each test's latest state."""
        results = {}
        for event in map(json.loads, self.results.read_text().splitlines()):
            results.setdefault((event["stage"], event["name"]), {}).update(event)
        return [result for result in results.values() if stage in (None, result["stage"])]

    def summarise(self):
        """Returns whether the check has passed."""
        results = self._read()
        self.say("")
        for stage in dict.fromkeys(result["stage"] for result in results):
            counts = Counter(result["outcome"] for result in self._read(stage))
            self.say(f"{stage}: " + ", ".join(f"{count} {outcome}" for outcome, count in counts.items()))
        for reason, count in Counter(result["reason"] for result in results if "reason" in result).items():
            self.say(f"Skipped {count}: {reason}")
        missed = [result for result in results if result["outcome"] in ("failed", "left out")]
        for result in missed:
            self.say(f"{result['outcome'].capitalize()}: {result['name']}")
        for problem in self._broken:
            self.say(problem)
        if self.table.exists():
            self.say("\n" + as_markdown(json.loads(self.table.read_text())["rows"]))
        return not self._broken and not any(
            result["outcome"] == "failed" or result["required"] for result in missed
        )


def gpu_test_files():
    """Collecting all tests would take a good part of the time. Those of the adapters come first."""
    paths = [path for path in (REPOSITORY / "tests").rglob("test_*.py") if _USES_A_GPU.search(path.read_text())]
    return sorted(map(str, paths), key=lambda path: (Path(path).parent.name != "adapters", path))


def main():
    started = time.time()
    parser = argparse.ArgumentParser("scripts/gpu-check")
    parser.add_argument("folder", nargs="?", type=Path, default="runs/gpu-check")
    parser.add_argument("--only", choices=["tests", "benchmarks"])
    parser.add_argument("--seconds", type=float, default=570, help="the time for all of it")
    parser.add_argument("--rehearse", action="store_true", help="run on the simulated GPU")
    options = parser.parse_args()
    if missing := [name for name in NEEDED if not find_spec(name)]:
        parser.error(f"{sys.executable} lacks {', '.join(missing)}. The script's header lists what it needs.")
    environment = (
        os.environ | {"PYTHONUNBUFFERED": "1"} | (simulated_cuda.variables() if options.rehearse else {})
    )
    probe = subprocess.run([sys.executable, "-c", _PROBE], env=environment, capture_output=True, text=True)
    if probe.returncode:
        parser.error(f"torch sees no CUDA GPU: {probe.stderr.strip().rpartition(chr(10))[2]}")

    check = Check(options.folder.resolve(), environment)
    check.say(f"Python {sys.version.split()[0]}, {probe.stdout.strip()}")
    if options.only != "benchmarks":
        deadline = started + options.seconds * (1 if options.only else TESTS_END)
        # The simulated GPU is torch's alone.
        for stage in ["torch", "tensorflow"] if find_spec("tensorflow") and not options.rehearse else ["torch"]:
            check.run(stage, deadline, "-m", "gpu and not exhaustive", *gpu_test_files())
    if options.only != "tests":
        table = f"--benchmark-json={check.table}"
        check.run("benchmarks", started + options.seconds, "benchmarks/test_gpu.py", "--benchmark", table)
    has_passed = check.summarise()
    verdict = "passed" if has_passed else "FAILED"
    check.say(
        f"\nThe {'rehearsal' if options.rehearse else 'check'} {verdict}, in {time.time() - started:.0f} seconds."
    )
    return not has_passed


if __name__ == "__main__":
    sys.exit(main())
