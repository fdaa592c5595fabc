"""The benchmark of a bundle and its peers through every interface, each in its own process."""

import logging
import shutil
import statistics
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import cycle
from pathlib import Path

import numpy as np

from ..catalog.catalog import list_files, read_record
from ..catalog.schema import BuildOptions
from ..runtime.attention.layout import SCRIPT_FILE
from ..runtime.audio import load_audio
from ..runtime.audio.manifest import Clip
from ..runtime.audio.samples import SAMPLE_RATE, write_wav
from ..runtime.audio.segments import find_speech_segments, normalize_loudness
from ..runtime.opening import find_export, open_export
from ..runtime.transcript import transcribe_long
from ..validate.graphs.inspection import MOONSHINE_VOICE
from .baselines import BASELINE, EXACT, FAST, Candidate, find_sibling_export
from .clients import ClientSetup
from .timing import (
    Cell,
    ProcessResult,
    Report,
    Table,
    compute_best_seconds,
    interleave,
    run_process,
)

log = logging.getLogger(__name__)

LOOP = "Python loop"
_DURATIONS = (1, 8, 30)
_ROUNDS = 2
_STARTUP_ROUNDS = 7
_WARM_UP_COUNT = 2
_PROGRAM = [sys.executable, "-m", "moonshine_export"]
LONG_SECONDS = 600
# The number of workload files by duration in seconds.
_FILE_COUNTS = {1: 12, 8: 6, 30: 2, 3: 1, LONG_SECONDS: 1}


@dataclass(frozen=True)
class System:
    """`build_command` takes the thread count. The audio paths are appended to its result."""

    client: str
    graphs: str
    build_command: Callable[[int], list[object]]

    def __str__(self) -> str:
        return f"{self.client} on {self.graphs}"

    def run(self, workload: tuple[int, Sequence[Path]]) -> ProcessResult:
        threads, files = workload
        return run_process([*self.build_command(threads), *files])


def measure_interfaces(
    directory: Path,
    tokens_path: Path,
    candidates: dict[str, Candidate],
    clips: Sequence[Clip],
    setups: Sequence[ClientSetup],
    temp_directory: Path,
    report: Report,
) -> list[Table]:
    workloads = write_workloads(clips, temp_directory)
    systems = [_make_loop_system(name, graphs, tokens_path) for name, graphs in candidates.items()]
    systems += [System(s.driver.name, FAST, s.build_command) for s in setups if s.graphs == FAST]
    tables = [_benchmark_durations(systems, workloads, threads, report) for threads in (1, 2)]
    return [
        *tables,
        _benchmark_library(directory, workloads),
        _measure_memory(directory, candidates, tokens_path, workloads[30][0]),
        _benchmark_long_file(directory, candidates, systems, workloads[LONG_SECONDS][0]),
        _benchmark_startup(directory, workloads[3][0]),
    ]


def _make_loop_system(name: str, graphs: Candidate, tokens_path: Path) -> System:
    program = [sys.executable, "-m", "moonshine_export.bench.plain_loop"]
    program += ["--tokens-per-sec", str(find_export(tokens_path.parent).token_rate)]
    paths = (graphs.encoder, graphs.decoder, tokens_path)
    return System(LOOP, name, lambda threads: [*program, "--threads", threads, *paths])


def _benchmark_durations(
    systems: list[System], workloads: dict[int, list[Path]], threads: int, report: Report
) -> Table:
    files = [path for seconds in _DURATIONS for path in workloads[seconds]]
    log.info("Timing 1, 8 and 30 s, threads: %d", threads)
    workload = (threads, [*workloads[8][:_WARM_UP_COUNT], *files])
    timings = interleave(systems, System.run, [workload] * _ROUNDS, notes=report.notes)
    # Remove the systems that failed, so that later tables skip them.
    systems[:] = timings
    runs = {system: [timing.result for timing in rounds] for system, rounds in timings.items()}
    ends = np.cumsum([len(workloads[seconds]) for seconds in _DURATIONS])[:-1]
    latencies = {}
    for system, results in runs.items():
        best = compute_best_seconds(result.parse_lines()[_WARM_UP_COUNT:] for result in results)
        latencies[system] = np.array([1000 * part.mean() for part in np.split(best, ends)])
    baselines = [ms for system, ms in latencies.items() if system.graphs not in (FAST, BASELINE)]

    def build_row(system: System) -> list[Cell]:
        is_compared = baselines and (system.client, system.graphs) == (LOOP, FAST)
        speedups = np.min(baselines, axis=0) / latencies[system] if is_compared else ()
        startup_seconds = min(
            r.seconds - compute_best_seconds([r.parse_lines()]).sum() for r in runs[system]
        )
        peak = max(result.megabytes for result in runs[system])
        cells = (*map(round, latencies[system]), round(startup_seconds, 2), round(peak))
        return [system.client, system.graphs, *cells, " / ".join(f"{x:.2f}" for x in speedups)]

    rows = list(map(build_row, runs))
    columns = ("Client", "Graphs", "1 s", "8 s", "30 s", "Start, s", "Peak MB", "x the best rival")
    return Table(f"Milliseconds a clip, threads: {threads}", columns, rows)


def _benchmark_library(directory: Path, workloads: dict[int, list[Path]]) -> Table:
    log.info("Timing the library")
    models = [open_export(directory, threads=threads) for threads in (1, 2)]
    rows = []
    for seconds in _DURATIONS:
        clips = list(map(load_audio, workloads[seconds]))
        timings = interleave(models, transcribe_long, clips * 3).values()
        times = np.reshape([[timing.seconds for timing in row] for row in timings], (2, 3, -1))
        single_ms, dual_ms = 1000 * times.min(axis=1).mean(axis=1)
        rows.append(
            (f"{seconds} s", round(single_ms), round(dual_ms), round(single_ms / dual_ms, 2))
        )
    columns = ("Clip", "1 thread", "2 threads", "2 threads lead by")
    return Table("Milliseconds a clip in transcribe_long, with word times", columns, rows)


def _measure_memory(
    directory: Path, candidates: dict[str, Candidate], tokens_path: Path, audio: Path
) -> Table:
    log.info("Measuring memory")
    options = BuildOptions("fast", client="sherpa-onnx")
    if sherpa_directory := find_sibling_export(directory, read_record(directory), options):
        candidates = {"for sherpa-onnx": Candidate.from_directory(sherpa_directory)} | candidates
    peaks = {}
    for name, graphs in candidates.items():
        (line,) = _make_loop_system(name, graphs, tokens_path).run((1, [audio])).parse_lines()
        peaks[name] = line["megabytes"]
    rows = [
        (name, round(peak), round(peak / peaks[BASELINE], 2) if BASELINE in peaks else "")
        for name, peak in peaks.items()
    ]
    title = "Memory above the bare runtime: default sessions, loaded and run on 30 s"
    return Table(title, ("Graphs", "Peak MB", "Share of the baseline's"), rows)


def _benchmark_long_file(
    directory: Path, candidates: dict[str, Candidate], systems: list[System], audio: Path
) -> Table:
    log.info("Timing ten minutes of audio")

    def make_system(name: str, graphs: str, *command: object) -> System:
        return System(name, graphs, lambda threads: [*command, "--threads", threads])

    programs = [make_system("transcribe", "this folder", *_PROGRAM, "transcribe", directory)]
    # A bundle's script holds the code of the version that exported it.
    baseline = candidates[BASELINE].directory if BASELINE in candidates else None
    for name, bundle in (("this folder", directory), (BASELINE, baseline)):
        if bundle and (script := bundle / SCRIPT_FILE).exists():
            programs.append(make_system(SCRIPT_FILE, name, sys.executable, "-B", script))
    # The other clients do not segment long audio, and it exceeds the maximum input length.
    segmenting = [system for system in systems if system.client in (LOOP, MOONSHINE_VOICE)]
    peers = [system for system in segmenting if system.graphs in (FAST, EXACT)]
    workloads = [(1, [audio]), (2, [audio])]
    timings = interleave(programs, System.run, workloads * _ROUNDS)
    timings |= interleave(peers, System.run, workloads)
    runs = {(s, n): [t.result for t in timings[s][n - 1 :: 2]] for s in timings for n in (1, 2)}
    seconds = {key: min(run.seconds for run in results) for key, results in runs.items()}
    rows = [
        (
            system.client,
            system.graphs,
            *(round(seconds[system, threads], 1) for threads in (1, 2)),
            round(max(run.megabytes for run in runs[system, 2])),
            round(seconds[system, 2] / seconds[programs[0], 2], 2) if system != programs[0] else "",
        )
        for system in programs + peers
    ]
    columns = ("Program", "Graphs", "1 thread, s", "2 threads, s", "Peak MB", "transcribe leads by")
    return Table("Ten minutes, whole process", columns, rows)


def _benchmark_startup(directory: Path, clip: Path) -> Table:
    commands = {
        "--help": [*_PROGRAM, "--help"],
        "list": [*_PROGRAM, "list"],
        "transcribe, 3 s clip": [*_PROGRAM, "transcribe", directory, clip],
        "catalog verify": [*_PROGRAM, "catalog", "verify", directory],
    }
    if shutil.which("sha256sum"):
        paths = (directory / name for name in list_files(directory))
        commands["sha256sum, the same files"] = ["sha256sum", *paths]
    rounds = range(_STARTUP_ROUNDS)
    timings = interleave(commands, lambda name, _: run_process(commands[name]), rounds)
    rows = [
        (name, round(statistics.median(timing.result.seconds for timing in runs), 3))
        for name, runs in timings.items()
    ]
    return Table("Short commands, whole process", ("Command", "Seconds"), rows)


def write_workloads(clips: Sequence[Clip], directory: Path) -> dict[int, list[Path]]:
    """Write WAV files that start at a speech onset. Return their paths by duration in seconds."""
    sampled = clips[:: max(len(clips) // 24, 1)]
    speech = [
        normalize_loudness(s.samples)
        for clip in sampled
        for s in find_speech_segments([clip.samples], 30)
    ]
    workloads: dict[int, list[Path]] = {}
    for seconds, count in _FILE_COUNTS.items():
        for index in range(count):
            first_index = index * len(speech) // count
            parts = []
            segments = cycle(speech[first_index:] + speech[:first_index])
            while sum(map(len, parts)) < seconds * SAMPLE_RATE:
                parts += [next(segments), np.zeros(SAMPLE_RATE // 4, np.float32)]
            workloads.setdefault(seconds, []).append(directory / f"{seconds}s-{index}.wav")
            write_wav(workloads[seconds][-1], np.concatenate(parts)[: seconds * SAMPLE_RATE])
    return workloads
