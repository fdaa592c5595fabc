"""File-to-file transcription, shared by the CLI and the shipped script."""

import contextlib
import os
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from ..audio import audio_blocks, read_duration
from ..audio.samples import SAMPLE_RATE
from ..decoding import Recognizer
from ..errors import (
    MoonshineError,
    UsageError,
    describe_error,
    format_timestamp,
    name_write_errors,
    print_message,
)
from ..files import open_output, read_text
from ..text.reference_text import MAX_TEXT_BYTES
from ..text.subtitles import OUTPUT_FORMATS
from ..text.words import Transcript
from .forced_alignment import align_text
from .options import TranscriptionOptions
from .parallel import Recordings
from .results import ResultCallback, SegmentResult, build_transcript

_MIN_PROGRESS_SECONDS = 90
# If stderr is not a terminal, each progress update is a new line.
_PERCENT_PER_LINE = 25
_MAX_WARNING_SPANS = 8
_MAX_WARNING_WORDS = 6


def transcribe_files(
    model: Recognizer,
    inputs: Sequence[Path],
    output: str | None,
    output_format: str | None,
    options: TranscriptionOptions,
    verbose: bool,
    force: bool,
    on_result: ResultCallback | None = None,
) -> int:
    """Transcribe `inputs` and return the exit status. A failed input does not stop the others."""
    output_format, targets = plan_outputs(inputs, output, output_format, force)
    audio = (audio_blocks(path, options.track, options.get_language(model)) for path in inputs)
    recordings = Recordings(model, audio, options)
    start_time = time.perf_counter()
    durations = []
    failure_count = 0
    for index, (path, target) in enumerate(zip(inputs, targets, strict=True)):
        try:
            durations.append(_probe_duration(path))
            with _track_progress(path, durations[-1]) as report:
                results = map(report, recordings.iter_results(index))
                transcript = build_transcript(results, on_result)
            print_warnings(path, transcript)
            write_transcript(transcript, output_format, target)
        except (MoonshineError, OSError) as error:
            if len(inputs) == 1 or isinstance(error, UsageError):
                raise
            failure_count += 1
            print_message(f"error: {describe_error(error)}")
    if verbose:
        label = f"{len(inputs)} files" if inputs[1:] else inputs[0]
        print_timing(label, sum(durations), start_time)
    if failure_count:
        print_message(f"{failure_count} of {len(inputs)} files failed.")
    return 1 if failure_count else 0


def align_file(
    model: Recognizer,
    path: Path,
    text_file: Path,
    output: str | None,
    output_format: str | None,
    options: TranscriptionOptions,
    verbose: bool,
    force: bool,
) -> None:
    """Align the text in `text_file` to the audio at `path`, and write the transcript."""
    output_format, (target,) = plan_outputs([path], output, output_format, force)
    if target and target.exists() and target.samefile(text_file):
        raise UsageError(f"The output would replace {text_file}. Choose another name.")
    text = read_text(text_file, MAX_TEXT_BYTES)
    start_time = time.perf_counter()
    seconds = _probe_duration(path)
    with _track_progress(path, seconds) as report:
        transcript = align_text(model, path, text, options, on_passage=report)
    print_warnings(path, transcript)
    write_transcript(transcript, output_format, target)
    if verbose:
        print_timing(path, seconds, start_time)


def plan_outputs(
    inputs: Sequence[Path], output: str | None, output_format: str | None, force: bool
) -> tuple[str, list[Path | None]]:
    """Return the format and each input's target, where None is standard output.

    Without `force`, an existing target is an error unless `output` names it.
    """
    if output is None:
        if len(inputs) > 1:
            raise UsageError("Several inputs need an output directory. Add -o DIR.")
        return output_format or "json", [None]
    path = Path(output)
    suffix = path.suffix.lower().lstrip(".")
    if not (path.is_dir() or output.endswith(("/", "\\"))):
        if len(inputs) == 1 and suffix:
            if suffix not in OUTPUT_FORMATS:
                suffixes = ", ".join(f".{name}" for name in OUTPUT_FORMATS)
                raise UsageError(f"Cannot write {path.suffix} files. Name the output {suffixes}.")
            if output_format not in (None, suffix):
                raise UsageError(f"--format {output_format} contradicts {path.name}. Omit one.")
            return suffix, [path]
        if suffix in OUTPUT_FORMATS or path.exists():
            raise UsageError(f"{path} names a file. Pass a directory, and optionally --format.")
    output_format = output_format or "json"
    # Inputs with the same stem keep their extension and, if they still collide, get a number.
    stems = [file.stem.casefold() for file in inputs]
    targets = []
    used_names = set()
    for file in inputs:
        base = name = file.stem if stems.count(file.stem.casefold()) == 1 else file.name
        number = 1
        while name.casefold() in used_names:
            name = f"{base}-{(number := number + 1)}"
        used_names.add(name.casefold())
        targets.append(path / f"{name}.{output_format}")
    if not force and (existing := [target for target in targets if os.path.lexists(target)]):
        others = f" and {len(existing) - 1} more exist" if existing[1:] else " exists"
        raise MoonshineError(
            f"{existing[0]}{others} already. Choose another -o, or add --force to replace."
        )
    return output_format, targets


def write_transcript(transcript: Transcript, output_format: str, target: Path | None) -> None:
    content = OUTPUT_FORMATS[output_format](transcript).encode()
    if target is None:
        with name_write_errors("standard output"):
            sys.stdout.buffer.write(content)
            sys.stdout.buffer.flush()
        return
    with open_output(target) as temp_path:
        temp_path.write_bytes(content)


def print_warnings(path: Path, transcript: Transcript) -> None:
    if transcript.get("truncated"):
        print_message(f"warning: decoding was truncated for some of the speech in {path}")
    if spans := transcript.get("untranscribed"):
        print_message(f"warning: {path} has possible speech but no text at {_format_spans(spans)}")
    unspoken = [chunk for chunk in transcript["chunks"] if chunk.get("unspoken")]
    if unspoken:
        preview = " ".join(chunk["text"] for chunk in unspoken[:_MAX_WARNING_WORDS])
        print_message(
            f"warning: {len(unspoken)} words of the text are not spoken in {path}, the first at "
            f"{format_timestamp(unspoken[0]['timestamp'][0])}: {preview!r}"
        )


def _format_spans(spans: Sequence[Sequence[float]]) -> str:
    text = ", ".join("-".join(map(format_timestamp, span)) for span in spans[:_MAX_WARNING_SPANS])
    omitted_count = len(spans) - _MAX_WARNING_SPANS
    return f"{text} and {omitted_count} more" if omitted_count > 0 else text


def print_timing(name: Path | str, seconds: float, start_time: float) -> None:
    elapsed = time.perf_counter() - start_time
    print_message(f"{name}: {seconds:.1f} s of audio in {elapsed:.2f} s, loading included")


def _probe_duration(path: Path) -> float:
    # A pipe can be opened only once.
    return (read_duration(path) or 0) if path.is_file() else 0


@contextlib.contextmanager
def _track_progress(
    path: Path, seconds: float
) -> Iterator[Callable[[SegmentResult], SegmentResult]]:
    """Yield a pass-through callback that prints progress if `seconds` is long enough."""
    is_terminal = sys.stderr.isatty()
    last_percent = 0

    def report(result: SegmentResult) -> SegmentResult:
        nonlocal last_percent
        if seconds >= _MIN_PROGRESS_SECONDS:
            fraction = (result.start_seconds + len(result.samples) / SAMPLE_RATE) / seconds
            percent = min(int(100 * fraction), 100)
            if percent >= last_percent + (1 if is_terminal else _PERCENT_PER_LINE):
                last_percent = percent
                print_message(f"{path.name}: {percent}%", end="\r" if is_terminal else "\n")
        return result

    yield report
    if last_percent and is_terminal:
        print("\033[K", end="", file=sys.stderr, flush=True)
