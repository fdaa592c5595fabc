"""Data sets: audio files, directories of them, and manifests in JSON Lines, CSV or TSV."""

import contextlib
import csv
import json
import math
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path, PureWindowsPath
from typing import Any

import numpy as np

from ..errors import MoonshineError, notify
from ..files import read_text
from . import audio_blocks
from .samples import SAMPLE_RATE, SampleQueue, concatenate_blocks

MAX_MANIFEST_BYTES = 64 << 20
JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
TABLE_SUFFIXES = (".csv", ".tsv", ".txt")
# This project's key, then NeMo's, Hugging Face's and Common Voice's.
AUDIO_KEYS = ("audio", "audio_filepath", "file_name", "path", "filename", "file")
_DELIMITERS = "\t,;|"
_MAX_HEADER_LINE = 20

Row = tuple[int, Any]
MANIFEST_NAME = "manifest.jsonl"
_MANIFEST_NAMES = (MANIFEST_NAME, "metadata.jsonl", "metadata.csv", "manifest.json")
# In a data set with several splits, use the test split, which is held out from training.
_TEST_MANIFESTS = ("test.tsv", "test_manifest.json", *(f"test/{name}" for name in _MANIFEST_NAMES))
_LIBRISPEECH_SUFFIX = ".trans.txt"
TEXT_KEYS = ("text", "sentence", "transcription", "transcript", "normalized_text", "raw_text")
_LANGUAGE_KEYS = ("language", "lang", "locale")
_SPEAKER_KEYS = ("speaker", "speaker_id", "client_id")
_SPAN_BLOCK_SAMPLES = 10 * SAMPLE_RATE
_MEDIA_SUFFIXES = frozenset(
    ".wav .flac .mp3 .m4a .aac .ogg .oga .opus .webm .aif .aiff .caf .wma .mp4 .mkv .mov".split()  # noqa: SIM905
)


def read_rows(path: Path) -> Iterator[Row]:
    """Yield (line number, row). CSV and TSV rows become dictionaries."""
    text = read_text(path, MAX_MANIFEST_BYTES).replace("\r\n", "\n").replace("\r", "\n")
    is_json = path.suffix.lower() in JSON_SUFFIXES or text.lstrip().startswith("{")
    return _parse_json_rows(path, text) if is_json else _parse_table_rows(path, text.split("\n"))


def normalize_field_name(name: str) -> str:
    return re.sub(r"[\s-]+", "_", name.strip().strip('"').strip().lower())


def _parse_json_rows(path: Path, text: str) -> Iterator[Row]:
    if text.lstrip().startswith("["):
        raise MoonshineError(
            f"{path} is one JSON array, not JSON Lines. Write each object on a separate line, "
            "without the brackets and commas between them."
        )
    for number, line in enumerate(text.split("\n"), 1):
        try:
            if line.strip():
                yield number, json.loads(line.strip().removeprefix("\ufeff"))
        except (ValueError, RecursionError) as error:
            raise MoonshineError(
                f"{path}, line {number}, is not JSON ({getattr(error, 'msg', 'too large')}). "
                'Write one object per line, in UTF-8: {"audio": "clip.wav", "text": "transcript"}'
            ) from error


def _parse_table_rows(path: Path, lines: list[str]) -> Iterator[Row]:
    start, delimiter = _find_header(path, lines)
    parse_cells = _parse_tsv_cells if delimiter == "\t" else _parse_csv_cells
    rows = parse_cells(lines[start:], delimiter)
    number = 0
    try:
        header = list(map(normalize_field_name, next(rows)[1]))
        while not header[-1]:
            header.pop()
        for number, cells in rows:
            cells = [cell.strip() for cell in cells]
            if any(cells[len(header) :]):
                raise MoonshineError(
                    f"{path}, line {start + number}, has more cells than the header. "
                    f"Quote each cell that contains {delimiter!r}."
                )
            # Concatenated tables repeat their header.
            if any(cells) and list(map(normalize_field_name, cells[: len(header)])) != header:
                row = {name: cell for name, cell in zip(header, cells, strict=False) if cell}
                yield start + number, row
    except csv.Error as error:
        raise MoonshineError(
            f"{path}, after line {start + number}, has a quote that is not closed or not doubled "
            f"({error}). Correct that row."
        ) from error


def _find_header(path: Path, lines: list[str]) -> tuple[int, str]:
    """Return the header's index and its locale-dependent delimiter. Titles may precede it."""
    for index, line in enumerate(lines[:_MAX_HEADER_LINE]):
        splits = {sep: list(map(normalize_field_name, line.split(sep))) for sep in _DELIMITERS}
        candidates = [sep for sep, names in splits.items() if set(names) & set(AUDIO_KEYS)]
        if candidates:
            delimiter = max(candidates, key=lambda sep: len(splits[sep]))
            return index, delimiter if len(splits[delimiter]) > 1 else ","
    raise MoonshineError(
        f"{path} has no header with an audio column. Start it with a line such as: file_name,text"
    )


def _parse_csv_cells(lines: list[str], delimiter: str) -> Iterator[tuple[int, list[str]]]:
    terminated = (line.rstrip() + "\n" for line in lines)
    reader = csv.reader(terminated, delimiter=delimiter, skipinitialspace=True, strict=True)
    return ((reader.line_num, cells) for cells in reader)


def _parse_tsv_cells(lines: list[str], delimiter: str) -> Iterator[tuple[int, list[str]]]:
    """Parse quoted cells, as spreadsheets write them, or else raw ones, as in Common Voice."""
    with contextlib.suppress(csv.Error):
        rows = list(_parse_csv_cells(lines, delimiter))
        # Two unescaped quotes would merge all the rows between them into one cell.
        if not any(delimiter in cell and "\n" in cell for _, cells in rows for cell in cells):
            return iter(rows)
    return ((number, line.split(delimiter)) for number, line in enumerate(lines, 1))


@dataclass(frozen=True)
class TimedWord:
    text: str
    start: float
    end: float


@dataclass(frozen=True)
class Clip:
    """An audio file or, with `span`, its (start, end) interval in seconds."""

    path: Path
    text: str | None = None
    language: str = ""
    speaker: str = ""
    words: tuple[TimedWord, ...] = ()
    span: tuple[float, float] | None = None

    @cached_property
    def samples(self) -> np.ndarray:
        return concatenate_blocks(self.read_blocks())

    def read_blocks(self, shared_queue: SampleQueue | None = None) -> Iterator[np.ndarray]:
        """Yield the samples. Spans of one file may reuse a `shared_queue` not yet past `span`."""
        if self.span is None:
            yield from audio_blocks(self.path)
            return
        queue = shared_queue or SampleQueue(audio_blocks(self.path))
        start, end = (min(seconds * SAMPLE_RATE, 2**62) for seconds in self.span)
        while queue.offset < round(end):
            target = round(start if queue.offset < round(start) else end)
            block, _ = queue.peek(min(target - queue.offset, _SPAN_BLOCK_SAMPLES))
            if not len(block):
                break
            if queue.offset >= round(start):
                yield block
            queue.skip(len(block))
        if queue.offset <= round(start):
            raise MoonshineError(f"{self.path} ends before {self.span[0]} s. Correct the offset.")


def find_clips(paths: Iterable[Path]) -> list[Clip]:
    """Expand audio files, manifests and directories. A directory's manifest takes precedence."""
    clips: list[Clip] = []
    for path in paths:
        if not path.exists():
            raise MoonshineError(f"{path} does not exist. Check the path.")
        if path.is_dir():
            path_clips = [clip for file in _find_manifests(path) for clip in read_manifest(file)]
            path_clips = path_clips or [Clip(file) for file in find_media_files(path)]
        elif path.suffix.lower() in (*JSON_SUFFIXES, *TABLE_SUFFIXES):
            path_clips = read_manifest(path)
        elif path.suffix.lower() in (".xlsx", ".xls", ".ods", ".numbers", ".parquet"):
            raise MoonshineError(f"{path} is not a plain-text manifest. Save it as CSV in UTF-8.")
        else:
            path_clips = [Clip(path)]
        if not path_clips:
            raise MoonshineError(f"{path} has no audio. Pass files, a directory or a manifest.")
        clips += path_clips
    return clips


def _find_manifests(directory: Path) -> list[Path]:
    for name in (*_MANIFEST_NAMES, *_TEST_MANIFESTS):
        if (directory / name).is_file():
            if name in _TEST_MANIFESTS:
                notify(f"Reading {directory / name}. For another split, pass its manifest.")
            return [directory / name]
    chapters = directory.rglob(f"*{_LIBRISPEECH_SUFFIX}")
    return sorted(path for path in chapters if not path.name.startswith("."))


def find_media_files(directory: Path) -> list[Path]:
    return sorted(
        file
        for file in directory.rglob("*")
        if file.suffix.lower() in _MEDIA_SUFFIXES
        and not file.name.startswith(".")
        and file.is_file()
    )


def read_manifest(path: Path) -> list[Clip]:
    is_librispeech = path.name.endswith(_LIBRISPEECH_SUFFIX)
    clips = []
    for number, row in _read_librispeech_rows(path) if is_librispeech else read_rows(path):
        try:
            clips.append(_parse_clip(row, path.parent))
        except (ValueError, OSError) as error:
            raise MoonshineError(f"{path}, line {number}: {error}. Correct that line.") from error
    return clips


def _read_librispeech_rows(path: Path) -> Iterator[tuple[int, dict[str, str]]]:
    for number, line in enumerate(read_text(path, MAX_MANIFEST_BYTES).splitlines(), 1):
        if line.strip():
            name, *words = line.split()
            yield number, {"audio": name, "text": " ".join(words), "speaker": name.split("-")[0]}


def _parse_clip(row: Any, directory: Path) -> Clip:
    row = _normalize_fields(row, 'each line must be one object with an "audio" path')

    def get_field(keys: tuple[str, ...]) -> Any:
        return next((row[key] for key in keys if row.get(key) is not None), None)

    audio = get_field(AUDIO_KEYS)
    # The datasets library writes its audio column as {"path": ...}.
    audio = audio.get("path") if isinstance(audio, dict) else audio
    if not isinstance(audio, str):
        raise ValueError('the row needs an "audio" path')
    text = get_field(TEXT_KEYS)
    if not isinstance(text, str | None) or not isinstance(row.get("words"), list | None):
        raise ValueError('"text" must be a string and "words" a list')
    words = tuple(map(_parse_timed_word, row.get("words") or ()))
    language, speaker = (str(get_field(k) or "").strip() for k in (_LANGUAGE_KEYS, _SPEAKER_KEYS))
    path = _resolve_audio_path(audio, directory)
    return Clip(path, text, language.lower(), speaker, words, _parse_clip_span(row))


def _resolve_audio_path(raw_path: str, directory: Path) -> Path:
    """Common Voice stores its audio in clips/, and LibriSpeech's manifests omit the suffix."""
    name = PureWindowsPath(raw_path.strip()).as_posix()
    for base in (directory, directory / "clips"):
        for suffix in ("", ".flac", ".mp3", ".wav"):
            if (path := base / f"{name}{suffix}").is_file():
                return path
    raise ValueError(f"{directory / name} does not exist (paths are relative to the manifest)")


def _parse_clip_span(row: dict[str, Any]) -> tuple[float, float] | None:
    """Return the interval at NeMo's "offset". A "duration" alone only describes the file."""
    if row.get("offset") is None:
        return None
    message = '"offset" and "duration" must be seconds, such as 1.5'
    try:
        start, duration = float(row["offset"]), float(row.get("duration") or math.inf)
    except (TypeError, ValueError, OverflowError) as error:
        raise ValueError(message) from error
    if not (0 <= start < math.inf and duration > 0):
        raise ValueError(message)
    return start, start + duration


def _parse_timed_word(entry: Any) -> TimedWord:
    message = 'each word needs "text", and "start" and "end" in seconds'
    entry = _normalize_fields(entry, message)
    try:
        word = TimedWord(str(entry["text"]), float(entry["start"]), float(entry["end"]))
    except (KeyError, TypeError, ValueError) as error:
        raise ValueError(f"{message}, got {str(entry)[:80]}") from error
    if not 0 <= word.start <= word.end < math.inf:
        raise ValueError(f"{word.text!r} has an invalid interval, {word.start} to {word.end} s")
    return word


def _normalize_fields(row: Any, message: str) -> dict[str, Any]:
    if not isinstance(row, dict):
        raise ValueError(message)
    return {normalize_field_name(key): value for key, value in row.items()}
