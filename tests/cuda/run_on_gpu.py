"""`make test-gpu`: builds the CUDA back end offline, tests it, times it, and writes one report.

Each step has a process and a deadline of its own, so a kernel that hangs or faults costs only that
step. SLANTILE_CUTLASS_DIR names CUTLASS's include folder, unless nvidia-cutlass is installed.
"""

import argparse
import dataclasses
import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
BUILD = "build/gpu"
LINES_KEPT = 300


@dataclasses.dataclass
class Step:
    name: str
    seconds: float
    command: list[str]
    settings: dict[str, str] = dataclasses.field(default_factory=dict)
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
            self.verdict, self.output = "FAILED", f"{self.command[0]} is not installed"
        self.taken = time.monotonic() - start
        print(f"{self.name}: {self.verdict}, {self.taken:.0f} s", flush=True)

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


def sanitized(tool, marks):
    options = ["--tool", tool, "--error-exitcode", "1", "--print-limit", "10"]
    command = ["compute-sanitizer", *options, "--kernel-name", "kns=slantile", *pytest("-m", marks)]
    # Each tensor then has an allocation of its own, whose bounds the tool knows.
    return Step(f"{tool}, {marks}", 100, command, {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"})


def bench(name, seconds, *rows):
    command = [
        sys.executable,
        "-m",
        "slantile",
        "bench",
        "cuda",
        "--seconds",
        "0.5",
        "--rows",
        *rows,
    ]
    return Step(name, seconds, command, {"COLUMNS": "120"})


def stages():
    """Lists of steps that run side by side. The first three are needed by all the rest."""
    options = [
        "-DSLANTILE_CUDA=ON",
        "-DSLANTILE_PYTHON=ON",
        f"-DPython_EXECUTABLE={sys.executable}",
    ]
    jobs = str(len(os.sched_getaffinity(0)))
    general = ("matmul-*", "masked-*", "grouped-*", "flat-*", "quant-*", "dot-*")
    return [
        [
            Step(
                "machine",
                30,
                ["nvidia-smi", "--query-gpu=name,compute_cap,driver_version", "--format=csv"],
            )
        ],
        [Step("configure", 60, ["cmake", "-S", ".", "-B", BUILD, *options])],
        [Step("build", 300, ["cmake", "--build", BUILD, "-j", jobs, "--target", "_core"])],
        [Step("conformance", 130, pytest("-m", "not hopper"))],
        [
            Step("Hopper kernel", 60, pytest("-m", "hopper")),
            Step(
                "conformance with the Hopper kernel allowed",
                60,
                pytest("-k", "cuda_products or cuda_streams"),
                {"SLANTILE_CUDA_HOPPER": "1"},
            ),
        ],
        [
            *(
                sanitized(tool, "not gpu and not hopper")
                for tool in ("memcheck", "racecheck", "synccheck")
            ),
            sanitized("memcheck", "hopper and not gpu"),
        ],
        [bench("benchmark of the Hopper kernel", 40, "hopper-*")],
        [bench("benchmark", 150, *general)],
    ]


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


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--report", type=Path, default=ROOT / "build/gpu-report.md")
    parser.add_argument("--seconds", type=float, default=570, help="for all steps together")
    arguments = parser.parse_args()
    deadline = time.monotonic() + arguments.seconds
    plan = stages()
    steps = [step for stage in plan for step in stage]
    arguments.report.parent.mkdir(parents=True, exist_ok=True)
    for index, stage in enumerate(plan):
        with ThreadPoolExecutor() as pool:
            list(pool.map(lambda step: step.run(deadline), stage))
        arguments.report.write_text(report(steps), encoding="utf-8")
        if index < 3 and stage[0].verdict != "passed":
            print(stage[0].output[-4000:])
            break
    print(f"The report is {arguments.report}")
    return int(any(step.verdict != "passed" for step in steps))


if __name__ == "__main__":
    sys.exit(main())
