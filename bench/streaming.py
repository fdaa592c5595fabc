"""The benchmark of a streaming export against the other contracts and Moonshine's graphs."""

import importlib.metadata
import logging
import shutil
import tempfile
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from ..catalog.catalog import read_record
from ..catalog.schema import BuildOptions, Record
from ..export.registry import reopen_streaming_source
from ..export.streaming.pipeline import SDK_OPTIONS
from ..runtime.audio.manifest import Clip
from ..runtime.audio.samples import SAMPLE_RATE, write_numbered_wavs
from ..runtime.errors import MoonshineError
from ..runtime.files import TOKENIZER_FILE
from ..runtime.streaming.contract import ENCODER, STEP_SAMPLES
from ..runtime.streaming.model import StreamingModel
from ..runtime.streaming.sdk_contract import (
    FRONTEND,
    SDK_GRAPH_FILES,
    SDK_GRAPHS,
    get_sdk_streaming_size,
)
from ..runtime.streaming.sdk_model import SdkModel
from ..runtime.streaming.stream import split_into_steps
from ..runtime.text.tokens import BOS_ID, get_client_token_rate
from ..upstream.streaming_source import StreamingSource
from ..validate.clients.drivers import ClientError, Driver, Request, get_drivers
from ..validate.streaming.moonshine_graphs import (
    UpstreamGraphs,
    export_five_graphs,
    quantize_as_published,
)
from ..validate.streaming.references import References
from ..validate.streaming.sdk_check import run_sdk_loop
from ..validate.thresholds import ENCODER_ERROR, LOGITS_ERROR
from .accuracy import measure_accuracy
from .baselines import find_sibling_export
from .replay import (
    ContractReplayer,
    Replayer,
    UpdateTarget,
    UpstreamReplayer,
    build_update_targets,
    open_draft_model,
    replay_updates,
    select_segments,
)
from .timing import (
    CLIENT_TIMEOUT_SECONDS,
    Report,
    Table,
    compute_best_seconds,
    interleave,
    time_call,
)

log = logging.getLogger(__name__)

ANIRA = "anira contract"
_CONTRACTS = {
    ANIRA: BuildOptions(contract="anira"),
    "fast contract": BuildOptions(contract="fast"),
    "fast contract, int8": BuildOptions(contract="fast", int8=True),
}
THIS_EXPORT = "this folder"
# With random weights a client decodes up to its token limit, which is slow.
_CLIENT_CLIP_COUNT = 3


def bench_streaming(
    directory: Path,
    clips: Sequence[Clip],
    engine: str,
    threads: int,
    checkpoint: str | None,
    drafts: Path | None,
    report: Report,
) -> None:
    model = StreamingModel(directory, engine, threads)
    record = read_record(directory)
    speech = select_segments(clips)
    models = _open_sibling_models(model, record, engine, report)
    report.tables.append(_benchmark_calls(models, speech[0]))

    systems: dict[str, Replayer] = {name: ContractReplayer(models[name]) for name in models}
    with tempfile.TemporaryDirectory() as temp_directory:
        if engine == "onnxruntime":
            systems |= _build_peer_systems(
                record, checkpoint, threads, Path(temp_directory), report
            )
    targets = build_update_targets(
        open_draft_model(model, drafts, report),
        speech,
        model.contract.vocab_size,
        get_client_token_rate(model.config, model.language),
    )
    report.tables.append(_benchmark_updates(systems, speech, targets, engine))
    if not model.stand_in:
        report.tables += measure_accuracy({**models}, clips)


def _open_sibling_models(
    model: StreamingModel, record: Record, engine: str, report: Report
) -> dict[str, StreamingModel]:
    models = {}
    for name, options in _CONTRACTS.items():
        sibling = find_sibling_export(model.folder, record, options)
        if options == record.options:
            models[name] = model
        elif sibling and (sibling / model.format.get_path(ENCODER)).exists():
            models[name] = StreamingModel(sibling, engine, model.threads)
        else:
            missing = replace(record, options=options).directory_name
            report.notes.append(f"Skipped the {name}: no sibling {missing} in {model.format.name}")
    return models


def _build_peer_systems(
    record: Record, checkpoint: str | None, threads: int, temp_directory: Path, report: Report
) -> dict[str, Replayer]:
    try:
        source = reopen_streaming_source(record, checkpoint)
        float_directory, int8_directory = build_peer_graphs(source, temp_directory)
    except MoonshineError as error:
        report.notes.append(f"Skipped Moonshine's graphs: {error}")
        return {}
    return {
        f"{get_peer_name()}, float": UpstreamReplayer(UpstreamGraphs(float_directory, threads)),
        f"{get_peer_name()}, int8": UpstreamReplayer(UpstreamGraphs(int8_directory, threads)),
    }


def _benchmark_calls(models: dict[str, StreamingModel], samples: np.ndarray) -> Table:
    """Time the encoder step and the decode step, with the cross-attention cache half full."""
    chunks = list(split_into_steps(np.resize(samples, 16 * STEP_SAMPLES)))

    def time_calls(name: str, _: int) -> list[list[float]]:
        stream = models[name].new_stream()
        steps = [time_call(stream.step, chunk).seconds for chunk in chunks]
        return [steps, [time_call(stream.score, [BOS_ID], i).seconds for i in range(len(chunks))]]

    medians = {
        name: 1000 * np.median([timing.result for timing in rounds], axis=(0, 2))
        for name, rounds in interleave(models, time_calls, range(3)).items()
    }
    rows = [
        (
            name,
            round(encoder_ms, 2),
            round(token_ms, 2),
            round(medians[ANIRA][0] / encoder_ms, 2) if ANIRA in medians else "",
        )
        for name, (encoder_ms, token_ms) in medians.items()
    ]
    columns = ("System", "Encoder step", "Token", "Encoder x anira")
    return Table("Single calls, median ms", columns, rows)


def _benchmark_updates(
    systems: dict[str, Replayer],
    speech: list[np.ndarray],
    targets: list[list[UpdateTarget]],
    engine: str,
) -> Table:
    log.info("Replaying the transcripts on %s", ", ".join(systems))
    pairs = list(zip(speech, targets, strict=True))
    # Warm up on the longest clip, which loads every decoder bucket that the others need.
    warm_up = [max(pairs, key=lambda pair: len(pair[0]))]
    timings = interleave(systems, lambda name, x: replay_updates(systems[name], x), pairs, warm_up)
    updates = {name: [u for clip in clips for u in clip.result] for name, clips in timings.items()}
    seconds = sum(map(len, speech)) / SAMPLE_RATE
    cpu = {name: sum(update.cpu_seconds for update in runs) for name, runs in updates.items()}
    peer_cpu = min((cpu[name] for name in cpu if name.startswith("Moonshine")), default=None)
    rows = [
        (
            name,
            round(1000 * cpu[name] / seconds, 1),
            *(round(1000 * t, 1) for t in np.percentile([u.seconds for u in runs], [50, 95])),
            round(float(np.mean([update.result for update in runs])), 1),
            round(cpu[ANIRA] / cpu[name], 2) if ANIRA in cpu else "",
            round(peer_cpu / cpu[name], 2) if peer_cpu else "",
        )
        for name, runs in updates.items()
    ]
    columns = ("System", "CPU ms per s", "Median ms", "95th ms", "Calls", "x anira", "x Moonshine")
    return Table(f"Live updates on {engine}: {len(speech)} clips, {seconds:.0f} s", columns, rows)


def get_peer_name() -> str:
    return f"Moonshine {importlib.metadata.version('moonshine-voice')}"


def build_peer_graphs(source: StreamingSource, temp_directory: Path) -> tuple[Path, Path]:
    """Return the directories of Moonshine's graphs: in float, and quantized as published."""
    log.info("Exporting Moonshine's five graphs")
    export_five_graphs(source, temp_directory / "float")
    quantize_as_published(temp_directory / "float", temp_directory / "published")
    return temp_directory / "float", temp_directory / "published"


def bench_sdk(
    directory: Path,
    clips: Sequence[Clip],
    threads: int,
    checkpoint: str | None,
    drafts: Path | None,
    report: Report,
) -> None:
    model = SdkModel(directory, threads)
    speech = select_segments(clips)
    source = reopen_streaming_source(read_record(directory), checkpoint)
    with tempfile.TemporaryDirectory() as temp_directory:
        _, peer_directory = build_peer_graphs(source, Path(temp_directory))
        shutil.copyfile(directory / TOKENIZER_FILE, peer_directory / TOKENIZER_FILE)
        directories = {THIS_EXPORT: directory, get_peer_name(): peer_directory}
        token_rate = get_client_token_rate(model.config, model.language)
        draft_model = open_draft_model(model, drafts, report)
        targets = build_update_targets(draft_model, speech, model.sdk_config.vocab_size, token_rate)
        request = Request(directory, get_sdk_streaming_size(source.variant.name), token_rate)
        request = replace(request, threads=threads, live=True)
        report.tables += [
            _measure_errors(directories, source),
            _benchmark_graphs(directories, speech, targets, threads),
            _benchmark_clients(directories, request, speech, report),
        ]
    if not model.stand_in:
        report.tables += measure_accuracy({THIS_EXPORT: model}, clips)


def _measure_errors(directories: dict[str, Path], source: StreamingSource) -> Table:
    log.info("Comparing both sets of graphs with transformers")
    references = References(source, (), with_augmentations=True)
    rows = []
    for name, directory in directories.items():
        graphs = UpstreamGraphs(directory)
        get_engine = graphs.engines.__getitem__
        results = run_sdk_loop(graphs.config, get_engine, references, len(source.pieces))
        errors = (
            np.mean([metric.value for metric in results.get_metrics() if metric.name == key])
            for key in (ENCODER_ERROR, LOGITS_ERROR)
        )
        sizes = {g: (directory / file).stat().st_size for g, file in SDK_GRAPH_FILES.items()}
        # Moonshine ships the frontend's weights as int8, and dequantizes them once.
        sizes[FRONTEND] //= 1 if name == THIS_EXPORT else 4
        megabytes = round(sum(sizes.values()) / 1e6, 1)
        rows.append((name, megabytes, *(round(float(error), 4) for error in errors)))
    columns = ("Graphs", "MB", "Memory's error", "Logits' error")
    return Table("Size, and mean error against PyTorch over the check's conditions", columns, rows)


def _benchmark_graphs(
    directories: dict[str, Path],
    speech: list[np.ndarray],
    targets: list[list[UpdateTarget]],
    threads: int,
) -> Table:
    log.info("Replaying the transcripts with the SDK's session settings")
    systems = {
        name: UpstreamGraphs(path, threads, like_sdk=True) for name, path in directories.items()
    }

    def time_graphs(name: str, clip: tuple[np.ndarray, list[UpdateTarget]]) -> np.ndarray:
        engines = systems[name].engines
        before = [engines[graph].seconds for graph in SDK_GRAPHS]
        replay_updates(UpstreamReplayer(systems[name]), clip)
        return np.subtract([engines[graph].seconds for graph in SDK_GRAPHS], before)

    clips = list(zip(speech, targets, strict=True))
    seconds = sum(map(len, speech)) / SAMPLE_RATE
    costs = {
        name: 1000 * np.sum([timing.result for timing in timings], axis=0) / seconds
        for name, timings in interleave(systems, time_graphs, clips, clips[:1]).items()
    }
    rows = [
        (
            name,
            *(round(ms, 1) for ms in (*cost, sum(cost))),
            round(sum(cost) / sum(costs[THIS_EXPORT]), 2),
        )
        for name, cost in costs.items()
    ]
    title = f"Milliseconds in the graphs per second of audio: {len(speech)} clips, {seconds:.0f} s"
    return Table(title, ("Graphs", *SDK_GRAPHS, "All", "x this folder"), rows)


def _benchmark_clients(
    directories: dict[str, Path], request: Request, speech: list[np.ndarray], report: Report
) -> Table:
    speech = speech[:: max(len(speech) // _CLIENT_CLIP_COUNT, 1)][:_CLIENT_CLIP_COUNT]
    seconds = sum(map(len, speech)) / SAMPLE_RATE
    requests = {name: replace(request, folder=path) for name, path in directories.items()}
    rows = []
    with tempfile.TemporaryDirectory() as temp_directory:
        audio = write_numbered_wavs(Path(temp_directory), speech)
        for driver in get_drivers(SDK_OPTIONS.target):
            if not driver.get_version():
                report.notes.append(f"Skipped: {driver.missing_reason}")
                continue
            log.info("Timing both sets of graphs in %s", driver.name)
            try:
                costs, calls = _time_client(driver, requests, audio)
            except ClientError as error:
                report.notes.append(f"Skipped a client: {error}")
                continue
            rows += [
                (
                    f"{driver.name} {driver.get_version()}",
                    name,
                    round(1000 * cost / seconds, 1),
                    calls[name],
                    round(cost / costs[THIS_EXPORT], 2),
                )
                for name, cost in costs.items()
            ]
    columns = ("Client", "Graphs", "ms per s of audio", "Decoder calls", "x this folder")
    return Table(f"Whole client, live: {len(speech)} clips, {seconds:.0f} s", columns, rows)


def _time_client(
    driver: Driver, requests: dict[str, Request], audio: list[Path]
) -> tuple[dict[str, float], dict[str, int]]:
    """Return each system's total of per-clip minimum seconds, and its decoder call count.

    A client cannot be teacher-forced, so one round logs its calls to show that the work is similar.
    """

    def run_client(name: str, is_logged: str) -> tuple[list[dict[str, Any]], str]:
        request = replace(requests[name], options=(("log_ort_run", is_logged),))
        return driver.run_with_log(request, audio, CLIENT_TIMEOUT_SECONDS)

    timings = interleave(requests, run_client, ("false", "true")).items()
    costs = {name: compute_best_seconds(t.result[0] for t in runs).sum() for name, runs in timings}
    return costs, {name: runs[-1].result[1].count("decoder_kv_session") for name, runs in timings}
