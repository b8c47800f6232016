"""`make test-gpu`: builds the CUDA back end offline, runs the chosen stages, and writes one report.

Each step has a process and a deadline of its own, so a kernel that hangs or faults costs only that
step. The deadlines of the build and of any one stage add up to less than ten minutes.
"""

import argparse
import dataclasses
import math
import os
import re
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
BUILD = "build/gpu"
LINES_KEPT = 300
SKIPPED = "skipped: it needs compute capability 9.0"
SELF_TEST = """
import time, torch
from slantile import _cuda
torch.zeros(1, device="cuda")
start = time.perf_counter()
verdicts = dict(_cuda.self_test())
print(verdicts, f"in {1e3 * (time.perf_counter() - start):.1f} ms, with the kernels' loading")
raise SystemExit(any(verdicts.values()))
"""


@dataclasses.dataclass
class Step:
    name: str
    seconds: float
    command: list[str]
    settings: dict[str, str] = dataclasses.field(default_factory=dict)
    needs_hopper: bool = False
    is_shown: bool = False  # whether its output is printed even if it passes
    verdict: str = "not run"
    taken: float = 0
    output: str = ""

    def run(self, deadline):
        start = time.monotonic()
        if start >= deadline:
            return
        path = os.pathsep.join(filter(None, (str(ROOT / "python"), os.environ.get("PYTHONPATH"))))
        environment = os.environ | {"PYTHONPATH": path, "PYTHONUNBUFFERED": "1"} | self.settings
        try:
            self._wait(environment, min(self.seconds, deadline - start))
        except FileNotFoundError:
            self.verdict, self.output = "FAILED", f"{self.command[0]} is not installed\n"
        self.taken = time.monotonic() - start
        shown = self.output[-3000:] if self.is_shown or self.verdict != "passed" else ""
        print(f"{shown}{self.name}: {self.verdict}, {self.taken:.0f} s", flush=True)

    def _wait(self, environment, seconds):
        with subprocess.Popen(
            self.command,
            cwd=ROOT,
            env=environment,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
            start_new_session=True,
        ) as process:
            try:
                self.output = process.communicate(timeout=seconds)[0]
                self.verdict = "passed" if process.returncode == 0 else "FAILED"
            except subprocess.TimeoutExpired:
                os.killpg(process.pid, signal.SIGKILL)
                self.output, self.verdict = process.communicate()[0], "TIMED OUT"


def pytest(*arguments):
    options = ["-q", "--tb=short", "--maxfail=10", "-p", "no:cacheprovider"]
    return [sys.executable, "-m", "pytest", "tests/cuda/python", *options, *arguments]


def sanitized(tool, marks, **options):
    flags = ["--tool", tool, "--error-exitcode", "1", "--print-limit", "10"]
    command = ["compute-sanitizer", *flags, "--kernel-name", "kns=slantile", *pytest("-m", marks)]
    # Each tensor then has an allocation of its own, whose bounds the tool knows.
    settings = {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}
    return Step(f"{tool}, {marks}", 300, command, settings, **options)


def bench(seconds, *kinds):
    command = [sys.executable, "-m", "slantile", "bench", "cuda", "--peers", "none"]
    command += ["--seconds", "1", "--rows", *(f"{kind}-*" for kind in kinds)]
    name = f"benchmark of {', '.join(kinds)}"
    return Step(name, seconds, command, {"COLUMNS": "120"}, is_shown=True)


def architectures():
    """Those of this machine's GPUs, which build several times sooner than the default ones."""
    listed = subprocess.getoutput("nvidia-smi --query-gpu=compute_cap --format=csv,noheader")
    found = re.findall(r"^(\d+)\.(\d)$", listed, re.MULTILINE)
    return ";".join(sorted({f"{major}{minor}-real" for major, minor in found}))


def preparation():
    """The steps that every stage needs."""
    query = ["nvidia-smi", "--query-gpu=name,compute_cap,driver_version", "--format=csv"]
    configure = ["cmake", "-S", ".", "-B", BUILD, "-G", "Ninja", "-DSLANTILE_CUDA=ON"]
    configure += [f"-DSLANTILE_CUDA_ARCHITECTURES={architectures()}"]
    configure += ["-DSLANTILE_PYTHON=ON", f"-DPython_EXECUTABLE={sys.executable}"]
    return [
        Step("machine", 10, query, is_shown=True),
        Step("configure", 40, configure),
        Step("build", 200, ["cmake", "--build", BUILD, "--target", "_core"]),
        Step("self-test", 30, [sys.executable, "-c", SELF_TEST], is_shown=True),
    ]


def stages():
    """Each stage is a list of turns, and the steps of a turn run side by side."""
    parts = ("cuda_products", "cuda_quant", "cuda_dist or cuda_refusals", "cuda_models")
    return {
        "conformance": [
            [Step(part, 210, pytest("-k", part)) for part in parts],
            [Step("cuda_streams", 90, pytest("-k", "cuda_streams"))],
        ],
        "benchmark": [
            [bench(90, "matmul", "general", "masked", "grouped", "dot")],
            [bench(100, "quant", "w4a8", "mxfp4")],
            [bench(110, "flat")],
        ],
        "hopper": [[Step("Hopper kernels", 240, pytest("-m", "hopper"), needs_hopper=True)]],
        "sanitizers": [
            [
                sanitized(tool, f"{marks} and not gpu", needs_hopper=marks == "hopper")
                for tool in ("memcheck", "racecheck", "synccheck")
                for marks in ("not hopper", "hopper")
            ]
        ],
    }


def report(steps):
    lines = ["# slantile on a GPU", "", "| step | verdict | seconds |", "| --- | --- | --- |"]
    lines += [f"| {step.name} | {step.verdict} | {step.taken:.0f} |" for step in steps]
    for step in steps:
        if step.output:
            lines += [
                "",
                f"## {step.name}",
                "",
                *(f"    {line}" for line in step.output.splitlines()[-LINES_KEPT:]),
            ]
    return "\n".join(lines) + "\n"


def main(words=None):
    known = stages()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("stages", nargs="*", help=f"default: {' '.join(known)}")
    parser.add_argument("--report", type=Path, default=ROOT / "build/gpu-report.md")
    parser.add_argument("--seconds", type=float, default=math.inf, help="for all steps together")
    arguments = parser.parse_args(words)
    if unknown := set(arguments.stages) - set(known):
        parser.error(f"there is no stage {min(unknown)!r}; expected {', '.join(known)}")
    deadline = time.monotonic() + arguments.seconds
    *needed, self_test = preparation()
    turns = [[step] for step in (*needed, self_test)]
    turns += [turn for name in dict.fromkeys(arguments.stages or known) for turn in known[name]]
    steps = [step for turn in turns for step in turn]
    arguments.report.parent.mkdir(parents=True, exist_ok=True)
    for turn in turns:
        for step in turn:
            if (
                step.needs_hopper
                and self_test.verdict == "passed"
                and "hopper" not in self_test.output
            ):
                step.verdict = SKIPPED
                print(f"{step.name}: {SKIPPED}", flush=True)
        with ThreadPoolExecutor() as pool:
            list(pool.map(lambda step: step.verdict == SKIPPED or step.run(deadline), turn))
        arguments.report.write_text(report(steps), encoding="utf-8")
        if turn[0] in needed and turn[0].verdict != "passed":
            break
    print(f"The report is {arguments.report}")
    return int(any(step.verdict not in ("passed", SKIPPED) for step in steps))


if __name__ == "__main__":
    sys.exit(main())
