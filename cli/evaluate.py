"""The `evaluate` command."""

import sys
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Argument, Option

from ..runtime.errors import escape_controls, format_timestamp, print_message
from .options import EngineName, Json, Threads
from .terminal import print_json, print_table

if TYPE_CHECKING:
    from ..evaluation import Results, Score

_MAX_CLIPS_SHOWN = 5
_MAX_ERRORS_SHOWN = 10


def evaluate(
    directories: Annotated[list[Path], Argument(metavar="DIR", help="Exports to score.")],
    audio: Annotated[
        list[Path],
        Option(
            metavar="DATA",
            help="Transcribed speech: a manifest, .csv or .tsv, or a Hugging Face, Common Voice or "
            "LibriSpeech directory. May be repeated.",
        ),
    ],
    checkpoint: Annotated[
        list[str] | None,
        Option(metavar="SOURCE", help="An export's source, if it is local. May be repeated."),
    ] = None,
    limit: Annotated[
        int | None, Option(min=1, metavar="N", help="Score N clips, spread evenly over the data.")
    ] = None,
    record: Annotated[
        bool, Option("--record", help="Write the metrics to each export's card and catalog.")
    ] = False,
    data_name: Annotated[
        str | None,
        Option(metavar="TEXT", help="The data's label in the card.  [default: its hash]"),
    ] = None,
    engine: EngineName = "onnxruntime",
    threads: Threads = 0,
    as_json: Json = False,
) -> None:
    """Score exports against PyTorch, on your transcribed speech."""
    from ..evaluation import RecordError
    from ..evaluation import evaluate as evaluate_exports

    errors = []
    try:
        results = evaluate_exports(
            directories, audio, checkpoint or (), record, data_name, limit, engine, threads
        )
    except RecordError as error:
        results = error.results
        errors.append(error)
    if as_json:
        print_json(asdict(results))
    else:
        _print_results(results)
    sys.stdout.flush()
    for message in (*errors, *results.unreadable[:_MAX_ERRORS_SHOWN]):
        print_message(f"error: {message}")
    if results.unreadable:
        print_message(f"{len(results.unreadable)} clips could not be read or scored.")
    if errors or results.unreadable:
        raise typer.Exit(1)


def _print_results(results: Results) -> None:
    from ..catalog.summary import format_points, format_size

    length = sum(clip.length for clip in results.clips)
    minutes = results.seconds / 60
    counts = f"{len(results.clips)} clips, {minutes:.1f} min, {length} {results.unit}s"
    print(f"{escape_controls(results.data)}: {counts}\n")
    print_table(
        ("Model", "Size", f"{results.unit.title()} errors", "Points above PyTorch (95% interval)"),
        [
            (
                score.name,
                format_size(score.size),
                f"{score.error_rate:.2%}",
                "" if score.difference is None else format_points(score.difference, score.interval),
            )
            for score in results.scores
        ],
    )
    references = {score.pytorch for score in results.scores}
    for score in results.scores:
        if score.name not in references and any(score.errors):
            _print_worst_clips(results, score)
    for note in results.notes:
        print(f"\nNote: {escape_controls(note)}")


def _print_worst_clips(results: Results, score: Score) -> None:
    from ..validate.scoring import format_word_diff

    name = escape_controls(score.name)
    print(f"\nThe worst clips of {name}, with [-reference-]{{+hypothesis+}}:")
    baseline = next((other for other in results.scores if other.name == score.pytorch), None)
    indices = [index for index, errors in enumerate(score.errors) if errors]
    for index in sorted(indices, key=lambda index: -score.errors[index])[:_MAX_CLIPS_SHOWN]:
        clip = results.clips[index]
        offset = f" at {format_timestamp(clip.offset)}" if clip.offset else ""
        location = escape_controls(Path(clip.audio).name + offset)
        baseline_errors = f", PyTorch {baseline.errors[index]}" if baseline else ""
        print(f"\n{location}: {score.errors[index]} wrong of {clip.length}{baseline_errors}")
        diff = format_word_diff(clip.text, score.texts[index], results.language)
        print(f"  {escape_controls(diff)}")
