"""Download a release to a staging directory, and commit it only after verification."""

import logging
import shutil
import tempfile
from dataclasses import replace
from pathlib import Path

from huggingface_hub import HfApi

from ..runtime.errors import MoonshineError, UsageError
from ..runtime.files import CATALOG_FILE, AnyPath
from ..upstream.download import parse_repository, wrap_hub_errors
from ..upstream.provenance import hash_file
from .catalog import ROOT, Catalog, Entry, describe_files
from .staging import stage_directory
from .verify import EDITED_CARD, require_intact, verify

log = logging.getLogger(__name__)

_RETRY_HINT = "Check the name, your token and the connection, then download again."


def download(
    release: str,
    out: AnyPath | None = None,
    variant: str | None = None,
    engine: str | None = None,
    force: bool = False,
) -> tuple[Path, Catalog]:
    """Download `release` (OWNER/NAME[@REVISION]) to `out`, adding to earlier downloads of it."""
    source = parse_repository(release)
    if source is None:
        raise UsageError(f"{release!r} is not a release. Pass OWNER/NAME or OWNER/NAME@REVISION.")
    repo = source.repo
    out = Path(out or repo.partition("/")[2])
    api = HfApi()
    with (
        wrap_hub_errors(f"download {repo}", _RETRY_HINT),
        tempfile.TemporaryDirectory() as temp_directory,
    ):
        info = api.model_info(repo, revision=source.revision)
        available = {file.rfilename for file in info.siblings or ()}
        if CATALOG_FILE not in available:
            raise MoonshineError(
                f"{repo} has no {CATALOG_FILE} to verify against. Use `hf download`."
            )
        path = api.hf_hub_download(repo, CATALOG_FILE, revision=info.sha, local_dir=temp_directory)
        catalog = replace(Catalog.read(Path(path)), repo=repo, revision=info.sha)
    selected = _select_paths(catalog, variant, engine)

    def fetch_file(directory: Path, path: str) -> None:
        with wrap_hub_errors(f"download {path} of {repo}", _RETRY_HINT):
            api.hf_hub_download(repo, path, revision=info.sha, local_dir=directory)

    def find_conflict(existing: Catalog) -> str | None:
        if existing.repo != repo:
            return f"contains an export that did not come from {repo}"
        return "has a card that was edited locally" if EDITED_CARD in verify(out) else None

    with stage_directory(out, force, find_conflict) as staging:
        directory = staging.directory
        downloaded = _read_downloaded_paths(out, repo)
        entries = [entry for entry in catalog.files if entry.path in selected | downloaded]
        cards = [entry for entry in entries if entry.path in catalog.card_paths]
        catalog.files = [entry for entry in entries if entry not in cards]
        log.info("Fetching %d files of %s at %s", len(catalog.files), repo, info.sha)
        for entry in catalog.files:
            old, new = out / entry.path, directory / entry.path
            if entry.path in downloaded and old.is_file() and hash_file(old) == entry.sha256:
                new.parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(old, new)
            else:
                fetch_file(directory, entry.path)
        for card in cards:
            # Cards are often edited on the hub. That changes no model, so it is only a warning.
            if card.path in available:
                fetch_file(directory, card.path)
                catalog.files += describe_files(directory, [card.path])
            if not any(card.has_content_of(entry) for entry in catalog.files):
                log.warning("warning: %s of %s differs from the released one", card.path, repo)
        shutil.rmtree(directory / ".cache", ignore_errors=True)
        catalog.exports = {
            name: record for name, record in catalog.exports.items() if (directory / name).is_dir()
        }
        _write_export_catalogs(directory, catalog)
        catalog.write(directory / CATALOG_FILE)
        hint = f"Nothing was written to {out}. Download again, or notify the publisher."
        require_intact(directory, hint, repo)
        staging.commit()
    return out, catalog


def _select_paths(catalog: Catalog, variant: str | None, engine: str | None) -> set[str]:
    files = catalog.files
    if variant is not None:
        directories = {r.title if name == ROOT else name for name, r in catalog.exports.items()}
        directories = directories or {e.path.partition("/")[0] for e in files if "/" in e.path}
        if variant not in directories:
            available = ", ".join(sorted(map(str, directories)))
            raise MoonshineError(f"{catalog.repo} has no {variant}. Choose from {available}.")
        if ROOT not in catalog.exports:
            files = [e for e in files if "/" not in e.path or e.path.startswith(f"{variant}/")]
    if engine is not None:
        engines = sorted({name for entry in files for name in _get_engines(entry)})
        if engine not in engines:
            raise MoonshineError(
                f"{catalog.repo} has no files for {engine}. Choose from {', '.join(engines)}."
            )
        files = [entry for entry in files if engine in (_get_engines(entry) or [engine])]
    return {entry.path for entry in files}


def _get_engines(entry: Entry) -> list[str]:
    return [entry.engine] if entry.engine else list(entry.engines)


def _read_downloaded_paths(out: Path, repo: str) -> set[str]:
    try:
        existing = Catalog.read(out / CATALOG_FILE)
    except MoonshineError:
        return set()
    return existing.paths if existing.repo == repo else set()


def _write_export_catalogs(directory: Path, catalog: Catalog) -> None:
    """On the hub, streaming exports share a catalog. `check` and `calibrate` need their own."""
    for name in catalog.exports.keys() - {ROOT}:
        files, exports = catalog.list_export_entries(name), {ROOT: catalog.exports[name]}
        export_catalog = replace(catalog, files=files, exports=exports, published_text={})
        export_catalog.write(directory / name / CATALOG_FILE)
        catalog.add_files(name, describe_files(directory / name, [CATALOG_FILE]))
