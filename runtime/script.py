"""The command line of moonshine_timestamps.py."""

import argparse
import importlib
import re
import sys
from pathlib import Path

from .attention.layout import BUNDLE, ENCODER_FILE
from .attention.model import MoonshineAttention
from .errors import MoonshineError, UsageError, get_first_line, print_message, report_errors
from .files import CONFIG_FILE
from .text.subtitles import OUTPUT_FORMATS
from .transcript.options import METHODS, TranscriptionOptions
from .transcript.to_files import align_file, transcribe_files

PUBLISHED_BUNDLES = {"es": "ipsilondev/moonshine-attention-ort-es"}


def main() -> None:
    parser = argparse.ArgumentParser(description="Transcribe speech with word timestamps.")
    add = parser.add_argument
    add("audio", type=Path, nargs="+", help="audio or video files")
    add("-o", "--output", help="a .json, .srt, .vtt or .txt file, or an output directory")
    add("--align", type=Path, metavar="TEXT_FILE", help="align this text: plain, .srt or .vtt")
    add("--format", choices=OUTPUT_FORMATS, help="for a directory or stdout (default: json)")
    add("--model-dir", help="a bundle directory or OWNER/NAME[@REVISION] (default: the script's)")
    add("--lang", help="the language (default: the bundle's)")
    add("--track", type=int, help="the audio track, from 1 (default: the one in that language)")
    add("--method", choices=METHODS, default=METHODS[0], help="default: %(default)s")
    add("--trim-silence", action="store_true", help="trim words to their voiced frames")
    add("--normalize", action="store_true", help="normalize each window to -20 dBFS")
    add("--tokens-per-sec", type=float, help="maximum token rate (default: the bundle's)")
    add("--max-chunk-sec", type=float, help="maximum segment length (default: 30)")
    add("--threads", type=int, default=0, help="default: one per core")
    add("--force", action="store_true", help="replace existing files in the -o directory")
    add("-v", "--verbose", action="store_true", help="print timings")
    arguments = parser.parse_args()
    if arguments.threads < 0:
        parser.error("--threads cannot be negative")
    if arguments.align and len(arguments.audio) > 1:
        parser.error("--align takes one audio file; pass the others separately")
    options = TranscriptionOptions(
        lang=arguments.lang,
        method=arguments.method,
        trim=arguments.trim_silence,
        tokens_per_sec=arguments.tokens_per_sec,
        max_chunk_sec=arguments.max_chunk_sec,
        normalize=arguments.normalize,
        track=arguments.track,
    )
    with report_errors():
        directory = find_bundle(arguments.model_dir, options.lang)
        model = MoonshineAttention(directory, arguments.threads)
        settings = (arguments.output, arguments.format, options, arguments.verbose, arguments.force)
        if arguments.align:
            align_file(model, arguments.audio[0], arguments.align, *settings)
        else:
            sys.exit(transcribe_files(model, arguments.audio, *settings))


def find_bundle(model_dir: str | None, language: str | None) -> Path:
    if model_dir is None:
        script_directory = Path(__file__).absolute().parent
        if (script_directory / ENCODER_FILE).is_file():
            return script_directory
        if language not in PUBLISHED_BUNDLES:
            raise UsageError("No bundle in the script's directory. Pass --model-dir or --lang es.")
        repository = PUBLISHED_BUNDLES[language]
        directory = _download_bundle(repository, "")
        # This repository has no pinned commit or hash. The cache directory is named by its commit.
        print_message(
            f"No bundle in the script's directory, so it uses {repository} at {directory.name}. "
            f"That is the unverified upload of a third party, {repository.partition('/')[0]}. "
            f"To pin this revision, pass --model-dir {repository}@{directory.name}"
        )
        return directory
    if Path(model_dir).exists() or not re.fullmatch(r"\w[\w.-]*/[\w.-]+(@\S+)?", model_dir):
        return Path(model_dir)
    return _download_bundle(*model_dir.partition("@")[::2])


def _download_bundle(repository: str, revision: str) -> Path:
    try:
        hub = importlib.import_module("huggingface_hub")
    except ImportError as error:
        raise MoonshineError(
            f"{repository} is not a local directory, and downloading it needs huggingface_hub. "
            "Run `pip install huggingface_hub`, or pass a directory."
        ) from error
    try:
        names = [*BUNDLE.required_files, CONFIG_FILE]
        path = hub.snapshot_download(repository, revision=revision or None, allow_patterns=names)
        return Path(path)
    except Exception as error:  # the hub's client raises its HTTP library's errors too
        raise MoonshineError(
            f"{repository} is not a local directory, and downloading it from the hub failed "
            f"({get_first_line(error)}). Check the name and the connection."
        ) from error
