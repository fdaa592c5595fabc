"""Build a repository's next commit, merged with the edits made on the hub since the last one."""

from dataclasses import dataclass, field, replace
from pathlib import Path

from huggingface_hub import HfApi
from huggingface_hub.errors import RepositoryNotFoundError

from ..runtime.files import CATALOG_FILE, CONFIG_FILE
from ..upstream.metadata import CARD_FILE
from ..upstream.provenance import hash_file
from .card import CardSubject, generate_card
from .card_parts import Card, UserText, compute_text_digest
from .catalog import ROOT, Catalog, describe_files, get_prefix, join_licenses, merge_evaluations
from .validation_report import REPORT_FILE


@dataclass
class Remote:
    """A repository at `commit`. Its files are fetched into `temp_directory`."""

    repo: str
    temp_directory: Path
    commit: str | None = None
    sizes: dict[str, int] = field(default_factory=dict)
    catalog: Catalog = field(default_factory=lambda: Catalog([]))
    exists: bool = False
    is_public: bool = False

    @classmethod
    def read(cls, repo: str, temp_directory: Path) -> Remote:
        try:
            info = HfApi().model_info(repo, files_metadata=True)
        except RepositoryNotFoundError:
            return cls(repo, temp_directory)
        sizes = {file.rfilename: file.size or 0 for file in info.siblings or ()}
        remote = cls(repo, temp_directory, info.sha, sizes, exists=True, is_public=not info.private)
        if CATALOG_FILE in sizes and (catalog := Catalog.read(remote.fetch(CATALOG_FILE))).exports:
            remote.catalog = catalog
        return remote

    def fetch(self, path: str) -> Path:
        """Return the local copy of `path`, which does not exist if the repository lacks it."""
        local_path = self.temp_directory / path
        if path in self.sizes and not local_path.exists():
            HfApi().hf_hub_download(
                self.repo, path, revision=self.commit, local_dir=self.temp_directory
            )
        return local_path

    def is_modified(self, path: str, catalog: Catalog) -> bool:
        """Whether the repository has `path` with a SHA256 other than the one in `catalog`."""
        return path in self.sizes and hash_file(self.fetch(path)) != catalog.digests.get(path)

    def read_card(self, path: str) -> Card:
        is_pristine = not self.catalog.is_edited and not self.is_modified(path, self.catalog)
        return Card.read(self.fetch(path), is_pristine)

    def merge_card(self, path: str, local: Card) -> tuple[Card, list[str], bool]:
        """Three-way merge the hub's user text into `local`. On a conflict, `local` has precedence.

        Return the merged card, the digests for `Catalog.published_text`, and whether the card
        would overwrite an edit that was made on the hub.
        """
        remote = self.read_card(path)
        empty = [compute_text_digest("")] * len(UserText._fields)
        bases = [*self.catalog.published_text.get(path, ()), *empty]
        merged_parts = list(
            map(_merge_text, local.user_text, remote.user_text, bases, strict=False)
        )
        is_rewritten = remote.is_edited and remote.digest != local.digest
        is_hub_edit = path in self.catalog.paths and self.is_modified(path, self.catalog)
        rows = list(zip(local.user_text, merged_parts, bases, strict=False))
        text = UserText(
            *(local_part if merged is None else merged for local_part, merged, _ in rows)
        )
        digests = [
            compute_text_digest(local_part) if local_part else base for local_part, _, base in rows
        ]
        has_conflict = None in merged_parts or (is_rewritten and is_hub_edit)
        return replace(local, user_text=text), digests, has_conflict


def _merge_text(local: str, remote: str, base_digest: str) -> str | None:
    """Return the side that differs from `base_digest`, or None on a conflict."""
    if not local or compute_text_digest(local) == base_digest:
        return remote
    if compute_text_digest(remote) == base_digest or remote in local:
        return local
    return remote if local in remote else None


@dataclass
class ReleaseTree:
    """`files` maps each path to upload to its local file.

    `conflicts` lists the paths whose hub edits the commit would overwrite. `replaced_cards` lists
    the hub's cards that have text missing from the commit, which need a backup.
    """

    remote: Remote
    temp_directory: Path
    catalog: Catalog = field(default_factory=lambda: Catalog([]))
    files: dict[str, Path] = field(default_factory=dict)
    conflicts: list[str] = field(default_factory=list)
    replaced_cards: list[Path] = field(default_factory=list)

    def build(self, exports: dict[str, Path], root_card: Card, force: bool) -> None:
        """`exports` maps hub directories to local ones. `root_card` has text for a shared card."""
        self.catalog.repo = self.remote.repo
        subjects = {name: self._add_export(name, path, force) for name, path in exports.items()}
        if ROOT not in exports:
            for name in self.remote.catalog.exports.keys() - {ROOT, *exports}:
                subjects[name] = self._add_remote_export(name)
            card = generate_card(dict(sorted(subjects.items())))
            # The hub reads metadata from the root card alone.
            cards = (root_card, *(subjects[name].card for name in exports))
            metadata = next(filter(None, (source.user_text.metadata for source in cards)), "")
            user_text = root_card.user_text._replace(metadata=metadata)
            card = self._merge_card(CARD_FILE, replace(card, user_text=user_text))
            self._add_card(CARD_FILE, card)
        self.catalog.license = join_licenses(self.catalog.exports.values())
        self.files[CATALOG_FILE] = self.temp_directory / CATALOG_FILE
        self.catalog.write(self.files[CATALOG_FILE])

    def _add_export(self, name: str, directory: Path, force: bool) -> CardSubject:
        local = Catalog.read(directory / CATALOG_FILE)
        record = local.exports[ROOT]
        if not force and (released := self.remote.catalog.exports.get(name)):
            files = self.remote.catalog.list_export_entries(name)
            record = merge_evaluations(record, local.files, released, files)
        self.catalog.exports[name] = record
        entries = [entry for entry in local.files if entry.path != CARD_FILE]
        self.catalog.add_files(name, entries)
        for entry in entries:
            path = get_prefix(name) + entry.path
            self.files[path] = directory / entry.path
            # Detect hub edits in text files only: models are too large to download and compare.
            if not (entry.engine or entry.provider) and path in self.remote.catalog.paths:
                catalogs = (self.remote.catalog, self.catalog)
                if all(self.remote.is_modified(path, catalog) for catalog in catalogs):
                    self.conflicts.append(path)

        path = get_prefix(name) + CARD_FILE
        stored_card = local.read_card(directory) if CARD_FILE in local.paths else Card()
        card = self._merge_card(path, stored_card)
        subject = CardSubject.from_directory(directory, record, local.sizes, card)
        if (record != local.exports[ROOT] or CARD_FILE not in local.paths) and not card.is_edited:
            card = replace(generate_card({ROOT: subject}), user_text=card.user_text)
        # An export in a subdirectory uses the root card, unless its card has user edits.
        if name == ROOT or card.is_edited or any(card.user_text) or path in self.remote.sizes:
            is_stored = card == stored_card and CARD_FILE in local.paths
            self._add_card(path, card, directory / CARD_FILE if is_stored else None)
        return subject

    def _add_remote_export(self, name: str) -> CardSubject:
        old = self.remote.catalog
        files = old.list_export_entries(name)
        self.catalog.exports[name] = old.exports[name]
        self.catalog.add_files(name, files)
        path = f"{name}/{CARD_FILE}"
        if path in old.published_text:
            self.catalog.published_text[path] = old.published_text[path]
        for file_name in (CONFIG_FILE, REPORT_FILE):
            self.remote.fetch(f"{name}/{file_name}")
        sizes = {entry.path: entry.size for entry in files}
        directory = self.remote.temp_directory / name
        card = self.remote.read_card(path)
        return CardSubject.from_directory(directory, old.exports[name], sizes, card)

    def _merge_card(self, path: str, local: Card) -> Card:
        card, digests, has_conflict = self.remote.merge_card(path, local)
        if any(local.user_text) or path in self.remote.catalog.published_text:
            self.catalog.published_text[path] = digests
        if has_conflict:
            self.conflicts.append(path)
        old = self.remote.read_card(path)
        if has_conflict or (old.body and old.is_edited and old.digest != card.digest):
            self.replaced_cards.append(self.remote.fetch(path))
        return card

    def _add_card(self, path: str, card: Card, stored_path: Path | None = None) -> None:
        """If `stored_path`, a local copy of `card`, is set, its bytes are uploaded unchanged."""
        self.files[path] = self.temp_directory / path
        self.files[path].parent.mkdir(exist_ok=True)
        content = stored_path.read_bytes() if stored_path else card.render()
        self.files[path].write_bytes(content)
        self.catalog.files += describe_files(self.temp_directory, [path])
