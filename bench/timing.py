"""The timing harness, and the benchmark report."""

import json
import platform
import re
import subprocess
import sys
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from ..runtime.errors import MoonshineError

Cell = str | float | int
CLIENT_TIMEOUT_SECONDS = 3600
# A child's peak RSS starts at its parent's RSS, so a small launcher process measures it.
_LAUNCHER = """
import os, subprocess, sys, time
started = time.perf_counter()
_, status, usage = os.wait4(subprocess.Popen(sys.argv[1:]).pid, 0)
print(time.perf_counter() - started, usage.ru_maxrss, file=sys.stderr)
sys.exit(status != 0)
"""


@dataclass(frozen=True)
class Table:
    title: str
    columns: Sequence[str]
    rows: Sequence[Sequence[Cell]]


def describe_processor() -> str:
    """Return the processor's name, and the instruction set that determines its int8 speed."""
    cpuinfo = Path("/proc/cpuinfo")
    text = cpuinfo.read_text() if cpuinfo.exists() else ""
    name = re.search(r"^model name\s*: (.*)", text, re.MULTILINE)
    instruction_sets = {
        "avx512_vnni": "AVX-512 VNNI",
        "avx_vnni": "AVX-VNNI",
        "avx2": "AVX2",
        "asimddp": "Arm dot product",
    }
    supported = (label for flag, label in instruction_sets.items() if flag in text.split())
    return f"{name[1] if name else platform.processor()} ({next(supported, platform.machine())})"


@dataclass
class Report:
    processor: str = field(default_factory=describe_processor)
    tables: list[Table] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Timing[R]:
    seconds: float
    cpu_seconds: float
    result: R


def time_call[R](function: Callable[..., R], *arguments: Any) -> Timing[R]:
    cpu_start, start = time.process_time(), time.perf_counter()
    result = function(*arguments)
    return Timing(time.perf_counter() - start, time.process_time() - cpu_start, result)


def interleave[K, W, R](
    systems: Iterable[K],
    run: Callable[[K, W], R],
    workloads: Sequence[W],
    warm_up: Sequence[W] = (),
    notes: list[str] | None = None,
) -> dict[K, list[Timing[R]]]:
    """Time every system on one workload before the next, so that noise affects all equally.

    With `notes`, a system that raises MoonshineError is dropped and its error appended to `notes`.
    """
    timings: dict[K, list[Timing[R]]] = {system: [] for system in systems}
    for workload in (*warm_up, *workloads):
        for system in list(timings):
            try:
                timings[system].append(time_call(run, system, workload))
            except MoonshineError as error:
                if notes is None:
                    raise
                notes.append(f"Skipped {system}: {error}")
                del timings[system]
    return {system: rows[len(warm_up) :] for system, rows in timings.items()}


def compute_best_seconds(rounds: Iterable[Sequence[dict[str, Any]]]) -> np.ndarray:
    """Return each clip's minimum time over `rounds`, each a program's parsed JSON lines."""
    return np.min([[line["seconds"] for line in lines] for lines in rounds], axis=0)


@dataclass(frozen=True)
class ProcessResult:
    seconds: float
    megabytes: float
    output: str

    def parse_lines(self) -> list[dict]:
        return [json.loads(line) for line in self.output.splitlines() if line.startswith("{")]


def run_process(command: Sequence[object]) -> ProcessResult:
    result = subprocess.run(
        [sys.executable, "-c", _LAUNCHER, *map(str, command)], capture_output=True, text=True
    )
    *messages, usage = result.stderr.splitlines()
    if result.returncode:
        raise MoonshineError(f"{command[1]} failed: {(messages or [usage])[-1][:200]}")
    seconds, peak = map(float, usage.split())
    return ProcessResult(seconds, to_megabytes(peak), result.stdout)


def to_megabytes(max_rss: float) -> float:
    """Convert `ru_maxrss`, which is in bytes on macOS and in KiB on Linux."""
    return max_rss * (1 if sys.platform == "darwin" else 1024) / 1e6
