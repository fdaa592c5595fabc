"""Build a directory in a hidden staging directory, and move it to its destination atomically."""

import contextlib
import ctypes
import itertools
import logging
import os
import shutil
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock, Timeout

from ..runtime.errors import MoonshineError, name_write_errors
from ..runtime.files import CATALOG_FILE
from .card_parts import Card, back_up_card
from .catalog import DISPOSABLE_NAMES, IGNORED_NAMES, Catalog
from .verify import EDITED_CARD, verify

log = logging.getLogger(__name__)

_AT_FDCWD = -100
_RENAME_EXCHANGE = 2


@contextlib.contextmanager
def lock_directory(destination: Path) -> Iterator[Path]:
    """Lock `destination`, clean up after a killed run, and yield the resolved path."""
    destination = destination.resolve()
    destination.parent.mkdir(parents=True, exist_ok=True)
    lock = FileLock(_get_sibling_path(destination, "lock"))
    try:
        lock.acquire(timeout=0)
    except Timeout:
        log.info("Waiting for another run that is writing %s", destination)
        lock.acquire()
    try:
        previous = _get_sibling_path(destination, "previous")
        if previous.exists() and not destination.exists():
            previous.rename(destination)
        for stale_path in (previous, _get_sibling_path(destination, "staging")):
            shutil.rmtree(stale_path, ignore_errors=True)
        yield destination
    finally:
        lock.release()


@dataclass
class Staging:
    """An empty `directory` to build in. It is discarded unless `commit` is called."""

    directory: Path
    destination: Path

    def commit(self) -> None:
        # Check again, since the user may have added files during the build.
        if _describe_user_files(self.destination):
            stem = f"{self.destination.name}.replaced"
            names = (
                self.destination.with_name(f"{stem}-{number}") for number in itertools.count(1)
            )
            backup = self.destination.rename(next(name for name in names if not name.exists()))
            log.info("Moved the existing files to %s", backup)
        elif (self.destination / CATALOG_FILE).is_file():
            _back_up_cards(self.destination, self.directory)
        _replace_directory(self.directory, self.destination)


@contextlib.contextmanager
def stage_directory(
    destination: Path, force: bool, find_conflict: Callable[[Catalog], str | None]
) -> Iterator[Staging]:
    """Lock `destination`, and yield an empty staging directory for its replacement.

    `find_conflict` receives the existing catalog, and returns why replacing it needs `force`, or
    None. User files are never deleted: with `force`, their directory is renamed as a backup.
    """
    with lock_directory(destination) as destination:
        user_files = _describe_user_files(destination)
        catalog_path = destination / CATALOG_FILE
        has_export = not user_files and catalog_path.exists()
        reason = find_conflict(Catalog.read(catalog_path)) if has_export else user_files
        if reason and not force:
            hint = "Choose another --out, or replace it with --force (FORCE=1)."
            raise MoonshineError(f"{destination} {reason}. {hint}")
        with _create_staging(destination) as staging:
            yield Staging(staging, destination)


@contextlib.contextmanager
def amend_directory(destination: Path, expected: Catalog) -> Iterator[Path]:
    """Yield a copy of `destination`, which replaces it if the block exits without an error."""
    with lock_directory(destination) as destination, _create_staging(destination) as staging:
        if Catalog.read(destination / CATALOG_FILE) != expected:
            raise MoonshineError(f"Another run replaced {destination} meanwhile. Run this again.")
        try:
            shutil.copytree(destination, staging, symlinks=True, dirs_exist_ok=True)
        except shutil.Error as error:
            # shutil.Error lists each failure as (source, destination, "[Errno N] cause: path").
            cause = error.args[0][0][2].partition("] ")[2].partition(":")[0]
            raise OSError(None, cause or "A file cannot be copied", str(destination)) from error
        yield staging
        _back_up_cards(destination, staging)
        is_working_directory = Path.cwd() == destination
        _replace_directory(staging, destination)
        if is_working_directory:
            os.chdir(destination)
            log.info("The working directory was replaced: re-enter it with `cd .`")


@contextlib.contextmanager
def _create_staging(destination: Path) -> Iterator[Path]:
    staging = _get_sibling_path(destination, "staging")
    staging.mkdir()
    try:
        with name_write_errors(destination):
            yield staging
    finally:
        shutil.rmtree(staging, ignore_errors=True)


def _back_up_cards(destination: Path, staging: Path) -> None:
    """Back up each card in `destination` that has edits missing from `staging`."""
    catalog = Catalog.read(destination / CATALOG_FILE)
    for path in sorted(catalog.card_paths):
        if catalog.read_card(destination, path).has_edits_missing_from(Card.read(staging / path)):
            back_up_card(destination / path, destination)


def _describe_user_files(destination: Path) -> str | None:
    if not destination.exists():
        return None
    if not destination.is_dir():
        return "is a file"
    names = {path.name for path in destination.iterdir()} - DISPOSABLE_NAMES
    if not names:
        return None
    try:
        records = Catalog.read(destination / CATALOG_FILE).exports.values()
        changed = [p.path for p in verify(destination) if p.kind != "missing" and p != EDITED_CARD]
    except MoonshineError:
        records, changed = [], []
    if not records:
        return "contains files that moonshine-export did not create"
    changed += sorted(names & IGNORED_NAMES)
    if changed or any(record.edited for record in records):
        return f"has been changed since it was created ({changed[0] if changed else CATALOG_FILE})"
    return None


def _replace_directory(staging: Path, destination: Path) -> None:
    for path in staging.rglob("*"):
        if path.is_file():
            with path.open("rb") as file:
                os.fsync(file)
    if destination.exists() and _swap_atomically(staging, destination):
        return
    # `destination` is missing between the two renames. `lock_directory` recovers from a kill there.
    previous = _get_sibling_path(destination, "previous")
    if destination.exists():
        destination.rename(previous)
    staging.rename(destination)
    shutil.rmtree(previous, ignore_errors=True)


def _swap_atomically(first: Path, second: Path) -> bool:
    """Swap two directories. Return False if the OS or the file system does not support it."""
    libc = ctypes.CDLL(None)
    if sys.platform == "darwin":
        return libc.renamex_np(bytes(first), bytes(second), _RENAME_EXCHANGE) == 0
    paths = (_AT_FDCWD, bytes(first), _AT_FDCWD, bytes(second))
    return hasattr(libc, "renameat2") and libc.renameat2(*paths, _RENAME_EXCHANGE) == 0


def _get_sibling_path(destination: Path, suffix: str) -> Path:
    return destination.with_name(f".{destination.name}.{suffix}")
