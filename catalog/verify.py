"""Write a directory's catalog, and verify the directory against it."""

import copy
import os
import re
from collections.abc import Collection, Iterable
from dataclasses import dataclass, replace
from pathlib import Path, PurePosixPath
from typing import Literal

from ..runtime.errors import MoonshineError, escape_controls
from ..runtime.files import CATALOG_FILE, AnyPath, is_outside
from ..runtime.streaming.formats import find_format
from ..upstream.metadata import CARD_FILE
from .card_parts import Card
from .catalog import (
    ROOT,
    Catalog,
    Entry,
    describe_files,
    get_anira_model_name,
    get_prefix,
    join_licenses,
    list_files,
)
from .schema import Record
from .validation_report import REPORT_FILE, ValidationReport


@dataclass(frozen=True)
class Problem:
    kind: Literal["changed", "missing", "unlisted", "unchecked", "outside the folder"]
    path: str

    def __str__(self) -> str:
        return f"{self.kind}: {escape_controls(self.path)}"


EDITED_CARD = Problem("changed", CARD_FILE)


def verify(folder: AnyPath, catalog: AnyPath | None = None) -> list[Problem]:
    """Return every mismatch between `folder` and its `catalog` or validation report."""
    directory = Path(folder)
    catalog_path = Path(catalog) if catalog else find_catalog(directory)
    expected = Catalog.read(catalog_path)
    present = {path for path in list_files(directory) if directory / path != catalog_path}
    listed = present & expected.paths
    escaping = {path for path in listed if is_outside(directory, path)}
    readable = [path for path in listed - escaping if (directory / path).is_file()]
    actual = {entry.path: entry for entry in describe_files(directory, readable)}

    problems = [Problem("unlisted", path) for path in present - expected.paths]
    for entry in expected.files:
        if entry.path in escaping:
            problems.append(Problem("outside the folder", entry.path))
        elif entry.path not in actual:
            problems.append(Problem("missing", entry.path))
        elif not actual[entry.path].has_content_of(entry):
            problems.append(Problem("changed", entry.path))
    reported = {problem.path for problem in problems}
    intact = [entry for entry in actual.values() if entry.path not in reported]
    problems += _find_unchecked(directory, Catalog(intact, expected.exports), skip=reported)
    return sorted(problems, key=lambda problem: problem.path)


def find_corruption(directory: Path) -> list[Problem]:
    """Return the problems of the listed files, except an edited card, which is allowed."""
    return [p for p in verify(directory) if p.kind != "unlisted" and p != EDITED_CARD]


def require_intact(directory: Path, hint: str, label: object = None) -> None:
    if problems := find_corruption(directory):
        summary = ", ".join(map(str, problems[:5])) + (", and more" if problems[5:] else "")
        raise MoonshineError(f"{label or directory} differs from its catalog ({summary}). {hint}")


def find_catalog(directory: Path) -> Path:
    """Return catalog.json or, if it is missing, the only NAME.catalog.json (anira's layout)."""
    default_path = directory / CATALOG_FILE
    matches = list(directory.glob(f"*.{CATALOG_FILE}"))
    return matches[0] if len(matches) == 1 and not default_path.exists() else default_path


def write_catalog(
    directory: Path, record: Record | None = None, include: Iterable[Path] = ()
) -> Catalog:
    """Catalog one export or a directory of several. Without a `record`, the old ones are kept.

    A file is listed if an export wrote it, a catalog lists it already, or `include` names it.
    """
    if not directory.is_dir():
        raise MoonshineError(f"{directory} is not a directory. Pass an export directory.")
    present = list_files(directory)
    has_catalog = (directory / CATALOG_FILE).is_file()
    old = Catalog.read(directory / CATALOG_FILE) if has_catalog else Catalog([])
    exports = {name: old.exports[name] for name in old.exports if (directory / name).is_dir()}
    listed = old.paths | _find_included(directory, present, include)
    if record:
        exports = {ROOT: record}
        listed |= {CARD_FILE, REPORT_FILE} if has_catalog else set(present)
    elif ROOT not in exports:
        for name, inner in _find_inner_catalogs(directory, present).items():
            exports[name] = inner.exports[ROOT]
            listed |= {f"{name}/{path}" for path in (*inner.paths, CATALOG_FILE)}
    paths = [path for path in present if path in listed]
    for path in paths:
        if is_outside(directory, path) or not (directory / path).is_file():
            raise MoonshineError(
                f"{directory / path} is not a regular file in the export. Copy it in, or remove it."
            )
    catalog = Catalog(describe_files(directory, paths), exports, old.license)
    if not record:
        _record_user_edits(directory, catalog, old)
    if unchecked := _find_unchecked(directory, catalog):
        is_missing = unchecked[0].kind == "missing"
        cause = "is missing" if is_missing else "is not a file that passed the checks"
        raise MoonshineError(
            f"{directory / unchecked[0].path} {cause}. Restore it, or export again."
        )
    catalog.files = [_add_model_name(entry, catalog.exports) for entry in catalog.files]
    if catalog.exports:
        catalog.license = join_licenses(catalog.exports.values())
    catalog.write(directory / CATALOG_FILE)
    return catalog


def _find_included(directory: Path, present: list[str], include: Iterable[Path]) -> set[str]:
    """Expand `include`: files or directories, relative to `directory` or else to the cwd."""
    included = set[str]()
    for path in include:
        candidates = (Path(os.path.normpath(directory.resolve() / path)), path.resolve())
        matches = (
            {name for name in present if (directory.resolve() / name).is_relative_to(candidate)}
            for candidate in candidates
            if candidate.is_relative_to(directory.resolve())
        )
        if not (names := next(filter(None, matches), None)):
            raise MoonshineError(f"--include {path} names no file in {directory}. Copy it there.")
        included |= names
    return included


def _find_inner_catalogs(directory: Path, present: list[str]) -> dict[str, Catalog]:
    """Skip the .replaced-N backups that --force creates, which belong to no release."""
    paths = (path for path in map(PurePosixPath, present) if path.name == CATALOG_FILE)
    names = (str(path.parent) for path in paths if not re.search(r"\.replaced-\d+/", str(path)))
    catalogs = {name: Catalog.read(directory / name / CATALOG_FILE) for name in names}
    return {name: catalog for name, catalog in catalogs.items() if ROOT in catalog.exports}


def _record_user_edits(directory: Path, catalog: Catalog, old: Catalog) -> None:
    """Set `Record.edited` if files differ from `old`, so that no later export deletes them."""
    changed = {path for path, _ in old.digests.items() ^ catalog.digests.items()}
    if not changed:
        catalog.repo, catalog.revision = old.repo, old.revision
        catalog.published_text = old.published_text
    elif ROOT in catalog.exports:
        # The digest in a card's end marker reveals edits, which a later export preserves.
        is_card_edit = changed == {CARD_FILE} and Card.read(directory / CARD_FILE).has_markers
        record = catalog.exports[ROOT]
        catalog.exports[ROOT] = replace(record, edited=record.edited or not is_card_edit)


def _find_unchecked(directory: Path, catalog: Catalog, skip: Collection[str] = ()) -> list[Problem]:
    """Return a problem for each file changed or missing since validation, and each new model."""
    paths = map(PurePosixPath, catalog.paths)
    validated = {str(path.parent) for path in paths if path.name == REPORT_FILE}
    problems = []
    for name in sorted(validated | catalog.exports.keys()):
        prefix = get_prefix(name)
        if prefix + REPORT_FILE in skip:
            continue
        checked = ValidationReport.read(directory / name).files if name in validated else {}
        for entry in catalog.list_export_entries(name):
            needs_check = entry.engine or entry.path in checked
            if needs_check and checked.get(entry.path) != entry.sha256:
                problems.append(Problem("unchecked", prefix + entry.path))
        listed = {entry.path for entry in catalog.list_export_entries(name)}
        listed |= {path.removeprefix(prefix) for path in skip}
        problems += [Problem("missing", prefix + path) for path in _find_missing(checked, listed)]
    return problems


def _find_missing(checked: Collection[str], listed: Collection[str]) -> list[str]:
    """Return the `checked` paths not in `listed`. A download may omit all files of an engine."""
    engines = {path: fmt.engine if (fmt := find_format(path)) else None for path in checked}
    present = {engine for path, engine in engines.items() if engine and path in listed}
    needed = [path for path, engine in engines.items() if not present or engine in (*present, None)]
    return [path for path in needed if path not in listed]


def _add_model_name(entry: Entry, exports: dict[str, Record]) -> Entry:
    """Set `entry.model` for a file in an .mlpackage, which anira needs to identify the graph."""
    match = re.match(r"(?:(.+)/)?coreml/(\w+)\.mlpackage/", entry.path)
    if match and (record := exports.get(match[1] or ROOT)):
        return copy.replace(entry, model=get_anira_model_name(record.variant, match[2]))
    return entry
