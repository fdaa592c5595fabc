"""The benchmark of a client export against the source graphs, in the real clients."""

import logging
import shutil
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from ..catalog.catalog import read_record
from ..catalog.schema import BuildOptions
from ..graph.onnx_file import serialize_model
from ..graph.ort_file import load_graph
from ..runtime.attention.layout import MIN_SAMPLES
from ..runtime.audio.manifest import Clip
from ..runtime.audio.samples import SAMPLE_RATE, write_numbered_wavs
from ..runtime.opening import find_export, read_runtime_config
from ..runtime.targets import Target, get_sdk_size, list_clients
from ..runtime.text.words import make_chunk
from ..runtime.transcript.options import DEFAULT_CHUNK_SECONDS
from ..surgery.passes.splice import ExposeCrossAttention
from ..validate.clients.drivers import Driver, Request, get_drivers
from .accuracy import (
    compute_absolute_errors,
    compute_error_percent,
    compute_percent_within_50_ms,
    get_rate_name,
)
from .baselines import (
    FAST,
    FLOAT_SOURCE,
    QUANTIZED_SOURCE,
    Candidate,
    find_sibling_export,
    save_as_published,
)
from .timing import CLIENT_TIMEOUT_SECONDS, Cell, Report, Table, compute_best_seconds, interleave

log = logging.getLogger(__name__)

BUNDLE = "fast bundle"
_ROUNDS = 2


@dataclass(frozen=True)
class ClientSetup:
    """One set of graphs in one client."""

    driver: Driver
    graphs: str
    request: Request

    def __str__(self) -> str:
        return f"{self.graphs} in {self.driver.name}"

    def build_command(self, threads: int) -> list[object]:
        return [*self.driver.build_command(replace(self.request, threads=threads))]


def prepare_clients(
    directory: Path, candidates: dict[str, Candidate], temp_directory: Path, report: Report
) -> list[ClientSetup]:
    """Return a client export's setups. For a bundle, return those of its sibling client exports."""
    record = read_record(directory)
    request = Request(
        directory,
        get_sdk_size(read_runtime_config(directory)["num_layers"]),
        find_export(directory).token_rate,
    )
    clients = [record.options.client] if record.options.client else list_clients()
    setups = []
    for client in clients:
        options = BuildOptions("fast", client=client)
        client_directory = directory
        if not record.options.client:
            client_directory = find_sibling_export(directory, record, options)
        if client_directory is None:
            report.notes.append(f"Skipped {client}: export with --for {client} first")
            continue
        drivers = [driver for driver in get_drivers(options.target) if driver.get_version()]
        missing = (driver for driver in get_drivers(options.target) if driver not in drivers)
        report.notes += [f"Skipped: {driver.missing_reason}" for driver in missing]
        directories = {FAST: client_directory}
        for name in (QUANTIZED_SOURCE, FLOAT_SOURCE):
            if drivers and name in candidates:
                directories[name] = temp_directory / client / name
                _copy_with_graphs(
                    client_directory, options.target, candidates[name], directories[name]
                )
        setups += [
            ClientSetup(driver, name, replace(request, folder=path, word_times=driver.is_sdk))
            for driver in drivers
            for name, path in directories.items()
        ]
    return setups


def measure_clients(
    setups: Sequence[ClientSetup],
    clips: Sequence[Clip],
    threads: int,
    temp_directory: Path,
    report: Report,
) -> list[Table]:
    # Most clients do not segment long audio.
    max_samples = DEFAULT_CHUNK_SECONDS * SAMPLE_RATE
    clips = [clip for clip in clips if MIN_SAMPLES <= len(clip.samples) <= max_samples]
    if not setups or not clips:
        return []
    tables = [
        _benchmark_speed(setups, clips, threads, temp_directory, report),
        _score_word_timestamps(setups, [clip for clip in clips if clip.words], temp_directory),
    ]
    return [table for table in tables if table.rows]


def _copy_with_graphs(export: Path, target: Target, graphs: Candidate, destination: Path) -> None:
    """Copy `export` to `destination`, replacing its graphs with `graphs` in published form."""
    layout = target.layout
    for name in layout.files:
        (destination / name).parent.mkdir(parents=True, exist_ok=True)
        if name not in layout.graphs:
            shutil.copyfile(export / name, destination / name)
    decoder = graphs.decoder
    if target.has_sdk_map:
        # The SDK is timed with word timestamps, so the source decoder needs attention outputs too.
        decoder = destination.with_name(f"{destination.name}.onnx")
        spliced = ExposeCrossAttention()(load_graph(graphs.decoder))
        decoder.write_bytes(serialize_model(spliced.model))
    for source, name in zip((graphs.encoder, decoder), layout.graphs, strict=True):
        save_as_published(source, destination / name)


def _benchmark_speed(
    setups: Sequence[ClientSetup],
    clips: Sequence[Clip],
    threads: int,
    temp_directory: Path,
    report: Report,
) -> Table:
    audio = write_numbered_wavs(temp_directory / "clips", (clip.samples for clip in clips))
    log.info("Timing the clips in each client")

    def run_client(setup: ClientSetup, files: list[Path]) -> list[dict[str, Any]]:
        # The first clip runs twice, once as a warm-up.
        request = replace(setup.request, threads=threads)
        return setup.driver.run(request, [files[0], *files], CLIENT_TIMEOUT_SECONDS)[1:]

    timings = interleave(setups, run_client, [audio] * _ROUNDS, notes=report.notes)
    seconds = {
        (setup.driver, setup.graphs): compute_best_seconds(t.result for t in rounds).sum()
        for setup, rounds in timings.items()
    }
    audio_seconds = sum(len(clip.samples) for clip in clips) / SAMPLE_RATE
    language = find_export(setups[0].request.folder).language

    def build_row(setup: ClientSetup) -> list[Cell]:
        total, fast_total = seconds[setup.driver, setup.graphs], seconds.get((setup.driver, FAST))
        texts = [line["text"] for line in timings[setup][0].result]
        return [
            f"{setup.driver.name} {setup.driver.get_version()}",
            setup.graphs,
            round(total / audio_seconds, 4),
            round(total / fast_total, 2) if fast_total and setup.graphs != FAST else "",
            compute_error_percent([clip.text for clip in clips], texts, language),
        ]

    title = f"In each client: {len(clips)} clips, {audio_seconds:.0f} s, threads: {threads}"
    columns = ("Client", "Graphs", "Real-time factor", "Fast leads by", get_rate_name(language))
    return Table(title, columns, list(map(build_row, timings)))


def _score_word_timestamps(
    setups: Sequence[ClientSetup], clips: Sequence[Clip], temp_directory: Path
) -> Table:
    sdk_setups = [s for s in setups if clips and s.driver.is_sdk and s.graphs == FAST]
    # The SDK gives no timestamps for a segment that reaches the end of the audio.
    padded = (np.pad(clip.samples, (0, SAMPLE_RATE)) for clip in clips)
    audio = write_numbered_wavs(temp_directory / "timed", padded)
    rows = []
    for setup in sdk_setups:
        client_directory = setup.request.folder
        bundle = find_sibling_export(
            client_directory, read_record(client_directory), BuildOptions("fast")
        )
        for name, directory in ((FAST, client_directory), (BUNDLE, bundle))[: 2 if bundle else 1]:
            log.info("Scoring word timestamps in %s, with %s", setup.driver.name, name)
            request = replace(setup.request, folder=directory)
            results = setup.driver.run(request, audio, CLIENT_TIMEOUT_SECONDS)
            chunks = ([make_chunk(*word) for word in result["words"]] for result in results)
            errors = compute_absolute_errors(clips, chunks)
            if len(errors):
                median, mean = (round(1000 * float(f(errors)), 1) for f in (np.median, np.mean))
                percent = compute_percent_within_50_ms(errors)
                rows.append((setup.driver.name, name, len(errors), median, mean, percent))
    columns = ("Client", "Graphs", "Words", "Median, ms", "Mean, ms", "Within 50 ms, %")
    return Table("Word starts and ends in Moonshine's SDK", columns, rows)
