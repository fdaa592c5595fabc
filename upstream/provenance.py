"""The origin of an export's weights, identified by the SHA256 of their files."""

import hashlib
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path

from ..runtime.files import DATA_SUFFIXES


@dataclass(frozen=True)
class StandIn:
    variant: str
    seed: int


@dataclass(frozen=True)
class Provenance:
    """`repo` is None for a local directory. `weights` is set if PyTorch weights came separately.

    If `files` are an adapter, `base` is the model that it was merged into.
    """

    repo: str | None = None
    revision: str | None = None
    files: dict[str, str] = field(default_factory=dict)
    tokenizer: Provenance | None = None
    weights: Provenance | None = None
    stand_in: StandIn | None = None
    base: Provenance | None = None

    def is_same_source(self, other: Provenance) -> bool:
        """Compare by file digests, ignoring the repository and the paths."""
        # Stored records may list a graph without its external data.
        include_data = self._has_external_data() and other._has_external_data()
        is_same_content = self._list_digests(include_data) == other._list_digests(include_data)
        return is_same_content and self.stand_in == other.stand_in

    def _has_external_data(self) -> bool:
        return any(path.endswith(DATA_SUFFIXES) for path in self.files)

    def _list_digests(self, include_data: bool) -> list[str]:
        return sorted(
            digest
            for part in filter(None, (self, self.tokenizer, self.weights, self.base))
            for path, digest in part.files.items()
            if include_data or not path.endswith(DATA_SUFFIXES)
        )


def hash_file(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def hash_files(directory: Path, paths: Iterable[str]) -> dict[str, str]:
    """Hash `paths` under `directory` in parallel, and return the digests sorted by path."""
    paths = sorted(paths)
    with ThreadPoolExecutor() as pool:
        digests = pool.map(hash_file, (directory / path for path in paths))
        return dict(zip(paths, digests, strict=True))
