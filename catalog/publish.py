"""Publish validated exports to the hub in one commit."""

import contextlib
import logging
import tempfile
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from pathlib import Path

from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi, get_session, get_token
from huggingface_hub.utils import build_hf_headers, hf_raise_for_status

from ..runtime.errors import MoonshineError, UsageError
from ..runtime.files import CATALOG_FILE, AnyPath, read_text
from ..runtime.opening import is_streaming, open_export
from ..runtime.streaming.contract import ENCODER
from ..runtime.streaming.formats import ONNX
from ..upstream.download import parse_repository, wrap_hub_errors
from ..upstream.metadata import CARD_FILE, MAX_TEXT_BYTES
from .card_parts import Card, back_up_card
from .catalog import ROOT, VECTORS_DIRECTORY, Catalog, list_files, read_record
from .release import ReleaseTree, Remote
from .staging import lock_directory
from .validation_report import ValidationReport
from .verify import require_intact

log = logging.getLogger(__name__)

_RETRY_HINT = "No partial release was made. Check the token and the connection, then publish again."
# A new repository may have a stub card that contains only the licence id.
_MAX_CARD_STUB_BYTES = 200


@dataclass
class Release:
    """`commit` and `pinned_catalog` stay None in a dry run."""

    repo: str
    upload: dict[str, int]
    delete: list[str] = field(default_factory=list)
    creates: str | None = None
    commit: str | None = None
    pinned_catalog: Path | None = None


def publish(
    folder: AnyPath, repo: str, public: bool = False, dry_run: bool = False, force: bool = False
) -> Release:
    """Release `folder`: one export, or a catalogued directory of streaming exports."""
    source = parse_repository(repo)
    if source is None or source.revision:
        raise UsageError(f"{repo!r} is not a repository name. Pass --repo OWNER/NAME.")
    directory = Path(folder).resolve()
    repo = source.repo
    api = HfApi()
    with contextlib.ExitStack() as stack:
        exports = _find_exports(directory)
        for path in exports.values():
            stack.enter_context(lock_directory(path))
            _require_releasable(path)
        if public:
            _require_licensed(exports.values())
        if not dry_run and not get_token():
            raise MoonshineError("No write token was found. Run `hf auth login` or set HF_TOKEN.")
        temp_directory = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        try:
            with wrap_hub_errors(f"read {repo}", _RETRY_HINT):
                remote = Remote.read(repo, temp_directory / ".remote")
        except MoonshineError as error:
            if not dry_run:
                raise
            log.info("%s. The plan is for a new repository.", str(error).split(". ")[0])
            remote = Remote(repo, temp_directory / ".remote")
        if remote.is_public:
            _require_licensed(exports.values())
        tree = ReleaseTree(remote, temp_directory)
        with wrap_hub_errors(f"read {repo}", _RETRY_HINT):
            tree.build(exports, _read_root_card(directory, remote, force), force)
        if not force:
            _require_no_conflict(tree)
        _log_skipped_files(directory, tree, exports.values())
        sizes = {path: file.stat().st_size for path, file in sorted(tree.files.items())}
        stale = remote.catalog.paths - tree.catalog.paths
        release = Release(repo, sizes, sorted(stale & remote.sizes.keys()))
        if not remote.exists:
            release.creates = "public" if public else "private"
        if not dry_run:
            _validate_card(api, tree.files[CARD_FILE])
            for card in tree.replaced_cards:
                back_up_card(card, directory)
            with wrap_hub_errors(f"publish to {repo}", _RETRY_HINT):
                release.commit = _create_commit(
                    api, release, tree, [p.name for p in exports.values()]
                )
            release.pinned_catalog = directory.with_name(f"{directory.name}.{CATALOG_FILE}")
            replace(tree.catalog, revision=release.commit).write(release.pinned_catalog)
        return release


def _find_exports(directory: Path) -> dict[str, Path]:
    """Map each export's directory on the hub to its local directory."""
    names = sorted(Catalog.read(directory / CATALOG_FILE).exports)
    records = {directory / name: read_record(directory / name) for name in names}
    jobs = [record.job for record in records.values()]
    if jobs == ["attention"]:
        return {ROOT: directory / names[0]}
    if set(jobs) != {"streaming"}:
        raise MoonshineError(
            f"{directory} is neither one bundle nor streaming exports. Pass one export directory."
        )
    exports: dict[str, Path] = {}
    for path, record in records.items():
        if (first := exports.setdefault(record.directory_name, path)) != path:
            raise MoonshineError(
                f"{first} and {path} would both be released as {record.directory_name}. "
                f"Move one out of {directory}, and run `catalog write` again."
            )
    return exports


def _read_root_card(directory: Path, remote: Remote, force: bool) -> Card:
    """A downloaded release of several exports has their shared card, which the user may edit."""
    catalog = Catalog.read(directory / CATALOG_FILE)
    if ROOT in catalog.exports or CARD_FILE not in catalog.paths:
        return Card()
    card = Card.read(directory / CARD_FILE)
    if not card.has_markers:
        return Card()
    if card.is_edited and card.digest != remote.read_card(CARD_FILE).digest and not force:
        raise MoonshineError(
            f"The generated part of {directory / CARD_FILE} was edited, and a release "
            "regenerates it. Move your text outside its markers, then publish with --force."
        )
    return card


def _log_skipped_files(directory: Path, tree: ReleaseTree, exports: Iterable[Path]) -> None:
    records = {path / name for path in exports for name in (CARD_FILE, CATALOG_FILE)}
    included = {*tree.files.values(), *records}
    for path in list_files(directory):
        if directory / path not in included and path != CARD_FILE:
            log.info("Skipping %s, which is in no export's catalog", path)


def _validate_card(api: HfApi, path: Path) -> None:
    """The hub otherwise rejects a card only at the commit, which leaves a new repository empty."""
    hint = f"Nothing was created or uploaded. Check the token and the metadata in {CARD_FILE}."
    with wrap_hub_errors("validate the model card", hint):
        content = {"content": read_text(path, MAX_TEXT_BYTES), "repoType": "model"}
        url = f"{api.endpoint}/api/validate-yaml"
        hf_raise_for_status(get_session().post(url, json=content, headers=build_hf_headers()))


def _require_releasable(directory: Path) -> None:
    require_intact(directory, "Export it again, or run `catalog write` if no model was changed.")
    report = ValidationReport.read(directory)
    if report.stand_in or read_record(directory).stand_in:
        raise MoonshineError(f"{directory} has stand-in weights. Export a checkpoint to publish.")
    if not report.passed or any(report.get_status(path) != "passed" for path in report.files):
        raise MoonshineError(f"{directory} did not pass its checks. See `moonshine-export check`.")
    # config.json may have been edited, and `open_export` validates it against the graphs.
    is_for_client = read_record(directory).options.client
    onnx_encoder = directory / ONNX.get_path(ENCODER)
    if is_for_client or not is_streaming(directory) or onnx_encoder.exists():
        open_export(directory, threads=1)


def _require_licensed(directories: Iterable[Path]) -> None:
    for directory in directories:
        fine_tune = read_record(directory).fine_tune
        if fine_tune and not fine_tune.license:
            raise MoonshineError(
                f"The checkpoint of {directory.name} has no licence, and a public release needs "
                "one. Export it again with --license-id ID or --license FILE, or publish it to a "
                "private repository."
            )


def _require_no_conflict(tree: ReleaseTree) -> None:
    remote, catalog = tree.remote, tree.catalog
    managed = remote.catalog.paths
    if remote.catalog.exports:
        managed.add(CATALOG_FILE)
    if remote.sizes.get(CARD_FILE, 0) <= _MAX_CARD_STUB_BYTES:
        managed.add(CARD_FILE)
    unmanaged = sorted((tree.files.keys() & remote.sizes.keys()) - managed)
    old, new = remote.catalog.exports, catalog.exports
    replaced = [name for name in old if name not in new or not old[name].is_same_build(new[name])]
    stale = (remote.catalog.paths & remote.sizes.keys()) - catalog.paths
    deleted = sorted(path for path in stale if f"/{VECTORS_DIRECTORY}/" not in path)
    hint = "Choose another --repo"
    if any(
        name not in new or old[name].directory_name != new[name].directory_name for name in replaced
    ):
        conflict = "contains another variant or profile, and a bundle needs a separate repository"
    elif replaced:
        conflict = f"contains a {old[replaced[0]].directory_name} that was made from other weights"
    elif deleted:
        conflict = f"contains {deleted[0]}, which this export lacks and would delete"
    elif unmanaged:
        conflict = f"contains a {unmanaged[0]} that moonshine-export did not publish"
    elif tree.conflicts:
        conflict = f"has a {tree.conflicts[0]} whose edits on the hub this release would overwrite"
        hint = "Make the same edits locally"
    else:
        return
    raise MoonshineError(f"{remote.repo} {conflict}. {hint}, or replace it with --force.")


def _create_commit(api: HfApi, release: Release, tree: ReleaseTree, names: list[str]) -> str:
    parent = tree.remote.commit
    if release.creates:
        api.create_repo(release.repo, private=release.creates == "private")
        parent = api.model_info(release.repo).sha
    operations = [CommitOperationAdd(path, file) for path, file in sorted(tree.files.items())]
    log.info("Uploading %d files to %s", len(operations), release.repo)
    return api.create_commit(
        release.repo,
        [*operations, *map(CommitOperationDelete, release.delete)],
        commit_message=f"Release {', '.join(names)}",
        # The catalog describes the whole repository, so a concurrent commit must fail this one.
        parent_commit=parent,
    ).oid
