"""catalog.json: the size and SHA256 of every file, and the provenance of each export."""

import copy
import os
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path, PurePosixPath
from typing import Any

import msgspec

from ..runtime.attention.layout import TOKENS_FILE
from ..runtime.errors import MoonshineError
from ..runtime.files import CATALOG_FILE, TOKENIZER_FILE, write_json
from ..runtime.streaming.formats import find_format
from ..runtime.targets import TOKENIZER_JSON
from ..upstream.metadata import CARD_FILE
from ..upstream.moonshine_graphs import UPSTREAM_DIRECTORY
from ..upstream.provenance import Provenance, hash_file, hash_files
from .card_parts import Card
from .schema import Record, read_versioned, to_versioned

ROOT = "."
VECTORS_DIRECTORY = "vectors"
DISPOSABLE_NAMES = frozenset({"__pycache__", ".DS_Store"})
IGNORED_NAMES = DISPOSABLE_NAMES | {".cache", ".git", ".gitattributes"}
_TOKEN_FILES = (TOKENS_FILE, TOKENIZER_FILE, TOKENIZER_JSON)


class Entry(msgspec.Struct, frozen=True, omit_defaults=True):
    """One file, in anira's schema. `engine` is None if every engine needs the file."""

    path: str
    size: int
    sha256: str
    engine: str | None = None
    engines: tuple[str, ...] = ()
    provider: str | None = None
    model: str | None = None

    def __post_init__(self) -> None:
        if not re.fullmatch("[0-9a-fA-F]{64}", self.sha256):
            raise ValueError(f"{self.path} has an invalid sha256")

    def has_content_of(self, other: Entry) -> bool:
        return self.size == other.size and self.sha256.lower() == other.sha256.lower()


@dataclass
class Catalog:
    """`exports` maps each export directory to its record. ROOT is the catalog's directory.

    In a release, `published_text` maps each uploaded card to the digests of its user text: the
    merge base, which distinguishes later edits on the hub from local ones.
    """

    files: list[Entry]
    exports: dict[str, Record] = field(default_factory=dict)
    license: str | None = None
    repo: str | None = None
    revision: str | None = None
    published_text: dict[str, list[str]] = field(default_factory=dict)

    @property
    def paths(self) -> set[str]:
        return {entry.path for entry in self.files}

    @property
    def digests(self) -> dict[str, str]:
        return {entry.path: entry.sha256.lower() for entry in self.files}

    @property
    def sizes(self) -> dict[str, int]:
        return {entry.path: entry.size for entry in self.files}

    @property
    def card_paths(self) -> set[str]:
        return {get_prefix(name) + CARD_FILE for name in (ROOT, *self.exports)}

    @property
    def is_edited(self) -> bool:
        return any(record.edited for record in self.exports.values())

    def read_card(self, directory: Path, path: str = CARD_FILE) -> Card:
        """A download's catalog also lists a card edited on the hub, so it is never pristine."""
        file = directory / path
        is_listed = file.is_file() and hash_file(file) == self.digests.get(path)
        return Card.read(file, is_pristine=is_listed and not (self.repo or self.is_edited))

    def list_export_entries(self, export: str) -> list[Entry]:
        """Return the entries under the directory `export`, with paths relative to it."""
        prefix = get_prefix(export)
        return [
            copy.replace(entry, path=entry.path.removeprefix(prefix))
            for entry in self.files
            if entry.path.startswith(prefix)
        ]

    def add_files(self, export: str, files: Iterable[Entry]) -> None:
        self.files += [copy.replace(entry, path=get_prefix(export) + entry.path) for entry in files]

    def get_root_record(self, directory: Path) -> Record:
        if ROOT not in self.exports:
            raise MoonshineError(f"{directory} is not a single export. Pass one export directory.")
        return self.exports[ROOT]

    def to_json(self) -> dict[str, Any]:
        content = to_versioned(replace(self, files=sorted(self.files, key=lambda e: e.path)))
        for name, record in self.exports.items():
            derived = {"stand_in": record.stand_in, "folder": record.directory_name}
            content["exports"][name] |= derived
        return content

    def write(self, path: Path) -> None:
        write_json(path, self.to_json())

    @classmethod
    def read(cls, path: Path) -> Catalog:
        """Read our format or anira's, which has only `repo`, `revision`, `license` and `files`."""
        if not path.is_file():
            raise MoonshineError(
                f"{path} does not exist. Pass an export directory, or run `catalog write` on it."
            )
        catalog = read_versioned(path, cls)
        for name in sorted(catalog.paths | (catalog.exports.keys() - {ROOT})):
            if not _is_safe_path(name):
                raise MoonshineError(
                    f"{path} lists {name!r}, which is not a normalized path inside its directory. "
                    "Do not use these files."
                )
        if len(catalog.paths) < len(catalog.files):
            raise MoonshineError(f"{path} lists a file twice. Download it again.")
        return catalog


def join_licenses(records: Iterable[Record]) -> str | None:
    """Return the combined licence of `records`, or None if any record has none."""
    licenses = {record.license for record in records}
    return None if None in licenses else " and ".join(sorted(map(str, licenses)))


def merge_evaluations(
    record: Record, files: Sequence[Entry], old_record: Record, old_files: Sequence[Entry]
) -> Record:
    """Add to `record` each evaluation of `old_record` whose models and tokenizer are unchanged."""

    def select_digests(entries: Sequence[Entry], runtime: str) -> set[tuple[str, str]]:
        return {
            (entry.path, entry.sha256.lower())
            for entry in entries
            if (entry.engine, entry.provider) == (runtime, None) or entry.path in _TOKEN_FILES
            if not entry.path.startswith(f"{UPSTREAM_DIRECTORY}/")
        }

    keys = {evaluation.key for evaluation in record.evaluations}
    still_valid = [
        evaluation
        for evaluation in old_record.evaluations
        if evaluation.key not in keys
        and select_digests(files, evaluation.runtime)
        == select_digests(old_files, evaluation.runtime)
    ]
    return replace(record, evaluations=(*still_valid, *record.evaluations))


def get_prefix(export: str) -> str:
    """Return the path prefix of the files in the directory `export`."""
    return "" if export == ROOT else f"{export}/"


def read_record(directory: Path) -> Record:
    return Catalog.read(directory / CATALOG_FILE).get_root_record(directory)


def find_record(directory: Path, source: Provenance) -> Record | None:
    """Return the record of the export in `directory`, or None unless its source is `source`."""
    try:
        record = read_record(directory)
    except MoonshineError:
        return None
    return record if record.source.is_same_source(source) else None


def list_files(directory: Path) -> list[str]:
    """Return every file but the catalog itself, as sorted relative paths."""
    paths = []
    for parent, directories, names in os.walk(directory):
        directories[:] = [name for name in directories if not _is_ignored(name)]
        links = [name for name in directories if Path(parent, name).is_symlink()]
        paths += [
            Path(parent, name).relative_to(directory).as_posix()
            for name in names + links
            if not _is_ignored(name)
        ]
    return sorted(set(paths) - {CATALOG_FILE})


def list_export_files(directory: Path) -> list[str]:
    """Return the existing files that the catalog lists or, before it is written, all files."""
    paths = list_files(directory)
    if not (directory / CATALOG_FILE).is_file():
        return paths
    listed = Catalog.read(directory / CATALOG_FILE).paths
    return [path for path in paths if path in listed]


def get_file_sizes(directory: Path) -> dict[str, int]:
    return {path: (directory / path).stat().st_size for path in list_export_files(directory)}


def describe_files(directory: Path, paths: Iterable[str]) -> list[Entry]:
    entries = []
    for path, digest in hash_files(directory, paths).items():
        entry = Entry(path, (directory / path).stat().st_size, digest)
        if export_format := find_format(path):
            # In anira's catalog, Core ML as an engine needs no provider.
            provider = (
                None if export_format.provider == export_format.engine else export_format.provider
            )
            entry = copy.replace(entry, engine=export_format.engine, provider=provider)
        elif f"/{VECTORS_DIRECTORY}/" in f"/{path}":
            # anira fetches every file that has no engine, unless it lacks that file's provider.
            entry = copy.replace(entry, provider="test-vectors")
        entries.append(entry)
    return entries


def get_anira_model_name(variant: str, graph: str) -> str:
    return f"moonshine-{variant}-{graph}"


def _is_ignored(name: str) -> bool:
    """A parent directory of exports also contains their lock files and staging directories."""
    return name in IGNORED_NAMES or bool(re.fullmatch(r"\..+\.(lock|staging|previous)", name))


def _is_safe_path(name: str) -> bool:
    path = PurePosixPath(name)
    is_valid = path.as_posix() == name and name != ROOT and not re.search(r"[\\:\x00-\x1f]", name)
    return is_valid and not path.is_absolute() and not {"..", ".git"} & set(path.parts)
