"""The `bench` command."""

from dataclasses import asdict
from pathlib import Path
from typing import Annotated

from typer import Option

from ..runtime.errors import UsageError, escape_controls
from .options import EngineName, ExportDirectory, Json, RecordedCheckpoint
from .terminal import print_json, print_table


def bench(
    directory: ExportDirectory,
    audio: Annotated[
        list[Path] | None,
        Option(metavar="PATH", help="Speech: a file, directory or manifest. May be repeated."),
    ] = None,
    threads: Annotated[
        int, Option(min=1, metavar="N", help="--full always times both 1 and 2.")
    ] = 1,
    engine: EngineName = "onnxruntime",
    full: Annotated[
        bool,
        Option("--full", help="Also time every interface and client, on short and long audio."),
    ] = False,
    baseline: Annotated[
        Path | None, Option(metavar="DIR", help="Also time this earlier export of Base or Tiny.")
    ] = None,
    conditions: Annotated[
        bool,
        Option("--conditions", help="Only score transcripts, with noise, transients and music."),
    ] = False,
    drafts: Annotated[
        Path | None,
        Option(metavar="BUNDLE", help="For stand-in weights: replay this export's text."),
    ] = None,
    checkpoint: RecordedCheckpoint = None,
    as_json: Json = False,
) -> None:
    """Benchmark an export against its baselines."""
    from ..bench.timing import Report
    from ..catalog.catalog import read_record
    from ..runtime.audio.manifest import find_clips
    from ..runtime.opening import find_export, is_streaming
    from ..validate.clips import load_bundled_clips

    report = Report()
    model = find_export(directory, engine, threads)
    if baseline and is_streaming(baseline):
        raise UsageError(f"{baseline} is a streaming export. Pass Base or Tiny as --baseline.")
    clips = find_clips(audio) if audio else load_bundled_clips(model.language)
    if not audio:
        report.notes.append(
            "These synthetic clips are also the calibration data. Pass --audio for real speech"
        )
    if conditions:
        if full or baseline or drafts or not any(clip.text for clip in clips):
            raise UsageError(
                "--conditions needs reference transcripts, and times nothing. "
                "Pass a manifest as --audio, and omit --full, --baseline and --drafts."
            )
        from ..bench.conditions import measure_conditions

        report.tables += measure_conditions(model, clips)
    elif is_streaming(directory):
        if full or baseline:
            raise UsageError("--full and --baseline are for Base and Tiny. Omit them.")
        from ..bench.streaming import bench_sdk, bench_streaming

        if model.stand_in:
            report.notes.append(
                "STAND-IN weights: the timings are representative; the text is meaningless"
            )
        if read_record(directory).options.client:
            bench_sdk(directory, clips, threads, checkpoint, drafts, report)
        else:
            bench_streaming(directory, clips, engine, threads, checkpoint, drafts, report)
    else:
        from ..bench.bundle import bench_bundle

        bench_bundle(directory, clips, threads, checkpoint, full, baseline, report)
    if as_json:
        print_json(asdict(report))
        return
    print(f"Processor: {report.processor}")
    for table in report.tables:
        print(f"\n{table.title}")
        print_table(table.columns, table.rows)
    print(*(f"\nNote: {escape_controls(note).rstrip('.')}." for note in report.notes), sep="")
