"""The benchmark of a bundle or a client export against its baselines."""

import logging
import tempfile
from collections.abc import Sequence
from pathlib import Path

from ..catalog.catalog import read_record
from ..runtime.audio.manifest import Clip
from ..runtime.audio.samples import SAMPLE_RATE
from ..runtime.decoding import Recognizer
from ..runtime.opening import find_export
from .accuracy import compute_error_percent, get_rate_name, measure_accuracy
from .baselines import BASELINE, FAST, FLOAT_SOURCE, Candidate, find_candidates
from .clients import measure_clients, prepare_clients
from .interfaces import measure_interfaces
from .plain_loop import PlainLoop
from .timing import Report, Table, interleave

log = logging.getLogger(__name__)


def bench_bundle(
    directory: Path,
    clips: Sequence[Clip],
    threads: int,
    checkpoint: str | None,
    full: bool,
    baseline: Path | None,
    report: Report,
) -> None:
    target = read_record(directory).options.target
    tokens_path = directory / target.layout.token_files[0]
    with tempfile.TemporaryDirectory() as name:
        temp_directory = Path(name)
        candidates = find_candidates(directory, checkpoint, temp_directory, report)
        candidates |= {BASELINE: Candidate.from_directory(baseline)} if baseline else {}
        log.info("Timing %s", ", ".join(candidates))
        model = find_export(directory)
        report.tables.append(_benchmark_plain_loop(candidates, tokens_path, clips, threads, model))
        log.info("Scoring transcripts and word timestamps")
        models = {name: find_export(c.directory) for name, c in candidates.items() if c.directory}
        report.tables += measure_accuracy(models, clips)
        if full or target.client:
            setups = prepare_clients(directory, candidates, temp_directory, report)
            report.tables += measure_clients(setups, clips, threads, temp_directory, report)
            if full:
                report.tables += measure_interfaces(
                    directory, tokens_path, candidates, clips, setups, temp_directory, report
                )


def _benchmark_plain_loop(
    candidates: dict[str, Candidate],
    tokens_path: Path,
    clips: Sequence[Clip],
    threads: int,
    model: Recognizer,
) -> Table:
    language = model.language
    loops = {
        name: PlainLoop(c.encoder, c.decoder, tokens_path, threads, model.token_rate)
        for name, c in candidates.items()
    }
    audio = [clip.samples for clip in clips]
    warm_up = [audio[0][: 8 * SAMPLE_RATE]]
    timings = interleave(loops, lambda name, x: loops[name].transcribe(x), audio, warm_up)
    seconds = {name: sum(timing.seconds for timing in rows) for name, rows in timings.items()}
    texts = {name: [timing.result for timing in rows] for name, rows in timings.items()}
    audio_seconds = sum(map(len, audio)) / SAMPLE_RATE
    rows = [
        (
            name,
            round(candidates[name].megabytes, 1),
            round(seconds[name] / audio_seconds, 4),
            round(seconds[name] / seconds[FAST], 2) if FAST in seconds and name != FAST else "",
            compute_error_percent(texts.get(FLOAT_SOURCE, ()), texts[name], language),
            compute_error_percent([clip.text for clip in clips], texts[name], language),
        )
        for name in loops
    ]
    title = f"In a plain loop: {len(clips)} clips, {audio_seconds:.0f} s, threads: {threads}"
    columns = ("Graphs", "MB", "Real-time factor", "Fast leads by", "Differs from float, %")
    return Table(title, (*columns, get_rate_name(language)), rows)
