"""Size-limited reads, and writes that preserve the old file if interrupted."""

import contextlib
import json
import os
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from .errors import MoonshineError, name_write_errors

# Attention bundles and streaming exports both have these.
CONFIG_FILE = "config.json"
TOKENIZER_FILE = "tokenizer.bin"
CATALOG_FILE = "catalog.json"

# The suffixes that optimum and torch append to a graph's file name for its external data.
DATA_SUFFIXES = ("_data", ".data")

MAX_JSON_BYTES = 16 << 20

AnyPath = str | os.PathLike[str]


def to_paths(paths: AnyPath | Iterable[AnyPath]) -> list[Path]:
    """Normalize one or more `paths`. Expands ~, because make passes its values quoted."""
    path_list = [paths] if isinstance(paths, str | os.PathLike) else paths
    return [Path(path).expanduser() for path in path_list]


def is_outside(directory: Path, path: AnyPath) -> bool:
    """Whether `path` resolves outside `directory`. Hub snapshots may link to the cache's blobs."""
    root = directory.resolve()
    allowed = [root]
    for parent in root.parents:
        if parent.name == "snapshots" and (parent.parent / "blobs").is_dir():
            allowed += [parent.parent / "blobs", parent.parent.parent / "blobs"]
    target = (directory / path).resolve()
    return not any(target.is_relative_to(base.resolve()) for base in allowed)


def read_limited(path: Path, limit: int) -> bytes:
    """Read `path`, and raise if it exceeds `limit` bytes, without reading the rest."""
    with path.open("rb") as file:
        content = file.read(limit + 1)
    if len(content) > limit:
        raise MoonshineError(
            f"{path} is larger than the limit of {limit >> 20} MB. Check that it is the right file."
        )
    return content


def read_text(path: Path, limit: int) -> str:
    """Read UTF-8, or the UTF-16 that Windows programs call Unicode."""
    content = read_limited(path, limit)
    try:
        return content.decode(json.detect_encoding(content))
    except UnicodeDecodeError as error:
        raise MoonshineError(f"{path} is not UTF-8 text. Save it again as UTF-8.") from error


def read_json(path: Path, limit: int = MAX_JSON_BYTES) -> dict[str, Any]:
    try:
        content = json.loads(read_limited(path, limit))
    except (ValueError, RecursionError) as error:
        raise MoonshineError(
            f"{path} is not valid UTF-8 JSON ({error}). Correct it or fetch it again."
        ) from error
    if not isinstance(content, dict):
        raise MoonshineError(f"{path} must hold one JSON object. Correct it or fetch it again.")
    return content


def round_trip_json(content: Any) -> Any:
    """Serialize and parse `content`, which converts tuples to lists."""
    return json.loads(format_json(content))


def format_json(content: Any) -> str:
    return json.dumps(content, indent=2, ensure_ascii=False) + "\n"


def write_atomically(path: Path, content: bytes) -> None:
    """Replace `path` without following a symlink, whose target may be a shared hub cache blob."""
    with _replace_on_success(path) as temp_path:
        temp_path.write_bytes(content)


@contextlib.contextmanager
def open_output(path: Path) -> Iterator[Path]:
    """Yield a temporary path that replaces `path` on success, preserving its mode and links."""
    path.parent.mkdir(parents=True, exist_ok=True)
    # A rename would detach the other hard links, or replace a device or a pipe.
    if path.exists() and (not path.is_file() or path.stat().st_nlink > 1):
        with name_write_errors(path), tempfile.TemporaryDirectory() as temp_directory:
            temp_path = Path(temp_directory, path.name)
            yield temp_path
            path.write_bytes(temp_path.read_bytes())
    else:
        with _replace_on_success(Path(os.path.realpath(path)), path.name) as temp_path:
            yield temp_path


@contextlib.contextmanager
def _replace_on_success(path: Path, temp_name: str = "partial") -> Iterator[Path]:
    try:
        with tempfile.TemporaryDirectory(dir=path.parent, prefix=".") as temp_directory:
            temp_path = Path(temp_directory, temp_name)
            yield temp_path
            if path.exists():
                shutil.copymode(path, temp_path)
            temp_path.replace(path)
    except OSError as error:
        # Report `path`, since the user never sees the temporary name.
        error.filename = str(path)
        raise


def write_json(path: Path, content: Any) -> None:
    write_atomically(path, format_json(content).encode())
