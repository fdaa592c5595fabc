"""The commands that use an export."""

import sys
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer
from typer import Argument, Option

from ..runtime.errors import UsageError
from .options import EngineName, ExportDirectory, Json, Threads, Track
from .terminal import print_json, print_table

if TYPE_CHECKING:
    from ..runtime.decoding import Recognizer

Output = Annotated[
    str | None,
    Option(
        "--output", "-o", metavar="PATH", help="A .json, .srt, .vtt or .txt file, or a directory."
    ),
]
OutputFormat = Annotated[
    Literal["json", "srt", "vtt", "txt"] | None,
    Option("--format", help="For a directory or standard output.  [default: json]"),
]
ForceOutput = Annotated[
    bool, Option("--force", help="Replace existing files in the directory that -o names.")
]
AsJson = Annotated[bool, Option("--json", help="The same as --format json.")]
Verbose = Annotated[bool, Option("--verbose", "-v", help="Print timings.")]


def transcribe(
    directory: ExportDirectory,
    audio: Annotated[
        list[Path],
        Argument(
            metavar="AUDIO",
            help="Audio or video files. With --live, - reads 16 kHz mono s16le from a pipe.",
        ),
    ],
    output: Output = None,
    output_format: OutputFormat = None,
    method: Annotated[
        Literal["calibrated", "whisper", "moonshine"],
        Option(help="The word timestamp method. The last two reproduce other programs."),
    ] = "calibrated",
    lang: Annotated[
        str | None, Option(metavar="CODE", help="The language, if not the export's.")
    ] = None,
    track: Track = None,
    trim_silence: Annotated[
        bool, Option("--trim-silence", help="Trim silence from words. Always on with calibrated.")
    ] = False,
    normalize: Annotated[
        bool,
        Option("--normalize", help="Normalize each window's loudness. Always on with calibrated."),
    ] = False,
    tokens_per_sec: Annotated[
        float | None,
        Option(metavar="N", help="Max tokens per second of audio.  [default: the export's]"),
    ] = None,
    max_chunk_sec: Annotated[
        float | None,
        Option(metavar="SECONDS", help="Max segment length.  [default: 30, streaming 15.5]"),
    ] = None,
    threads: Threads = 0,
    engine: EngineName = "onnxruntime",
    live: Annotated[
        bool, Option("--live", help="Print a streaming export's text incrementally.")
    ] = False,
    plot: Annotated[
        Path | None, Option(metavar="FILE.png", help="Plot the word alignment.")
    ] = None,
    plot_range: Annotated[
        str | None,
        Option(metavar="START-END", help="Such as 1:05-1:20.  [default: 10 s from the first word]"),
    ] = None,
    force: ForceOutput = False,
    verbose: Verbose = False,
    as_json: AsJson = False,
) -> None:
    """Transcribe speech to text, word timestamps or subtitles."""
    from ..runtime.transcript.options import TranscriptionOptions
    from ..runtime.transcript.to_files import transcribe_files

    file_format = _resolve_format(output_format, as_json)
    if (live or plot) and len(audio) > 1:
        raise UsageError("--live and --plot take one input. Pass the others separately.")
    if plot_range and not plot:
        raise UsageError("--plot-range requires --plot. Add --plot FILE.png.")
    options = TranscriptionOptions(
        lang, method, trim_silence, tokens_per_sec, max_chunk_sec, normalize, track
    )
    model = _load_model(directory, engine, threads)
    if live:
        from ..runtime.streaming.live import LiveTranscriber
        from .live import show_live

        if plot:
            raise UsageError("--live cannot be combined with --plot. Omit one.")
        show_live(LiveTranscriber(model, options), audio[0], output, file_format, verbose, force)
        return
    if not plot:
        raise typer.Exit(
            transcribe_files(model, audio, output, file_format, options, verbose, force)
        )
    if plot.suffix.lower() != ".png" or not model.has_attention:
        raise UsageError("--plot needs a .png file name, and an export that returns attention.")
    from ..runtime.transcript.plot import AlignmentPlot

    alignment_plot = AlignmentPlot(plot_range)
    status = transcribe_files(
        model, audio, output, file_format, options, verbose, force, alignment_plot.add
    )
    alignment_plot.save(model, method, plot)
    raise typer.Exit(status)


def align(
    directory: ExportDirectory,
    audio: Annotated[Path, Argument(metavar="AUDIO", help="An audio or video file.")],
    text_file: Annotated[
        Path, Argument(metavar="TEXT_FILE", help="The transcript: plain text, .srt or .vtt.")
    ],
    output: Output = None,
    output_format: OutputFormat = None,
    track: Track = None,
    threads: Threads = 0,
    engine: EngineName = "onnxruntime",
    force: ForceOutput = False,
    verbose: Verbose = False,
    as_json: AsJson = False,
) -> None:
    """Force-align a transcript or subtitles to audio."""
    from ..runtime.transcript.options import TranscriptionOptions
    from ..runtime.transcript.to_files import align_file

    file_format = _resolve_format(output_format, as_json)
    model = _load_model(directory, engine, threads)
    options = TranscriptionOptions(track=track)
    align_file(model, audio, text_file, output, file_format, options, verbose, force)


def _resolve_format(output_format: str | None, as_json: bool) -> str | None:
    if as_json and output_format not in (None, "json"):
        raise UsageError(f"--json contradicts --format {output_format}. Omit one.")
    return "json" if as_json else output_format


def _load_model(directory: Path, engine: str, threads: int) -> Recognizer:
    from ..runtime.opening import find_export

    model = find_export(directory, engine, threads)
    if model.stand_in:
        print("warning: these are stand-in weights, so the text is meaningless", file=sys.stderr)
    return model


def calibrate(
    directory: ExportDirectory,
    audio: Annotated[list[Path], Option(metavar="MANIFEST", help="Speech with word timestamps.")],
    as_json: Json = False,
) -> None:
    """Select alignment heads from reference word timestamps."""
    from ..export.recheck import calibrate_export

    alignment = calibrate_export(directory, audio)
    if as_json:
        print_json(asdict(alignment))
        return
    print_table(("Heads", "Error on held-out clips, ms"), alignment.held_out_error_ms.items())
    heads = ", ".join(map(str, alignment.heads)) or "all"
    print(f"Stored the best: heads {heads}, offset {alignment.offset_seconds} s.")
