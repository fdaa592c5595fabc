"""Fetch a source's files from the Hugging Face Hub, its cache or a URL."""

import contextlib
import errno
import hashlib
import re
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from ..runtime.errors import MoonshineError, get_first_line, name_write_errors
from .provenance import Provenance, hash_file, hash_files
from .variants import Source

_USER_AGENT = "moonshine-export"
_REPOSITORY = re.compile(r"(\w[\w.-]*/\w[\w.-]*)(?:@(\S+))?")
_MAX_MESSAGE_LENGTH = 300
_STATUS_DESCRIPTIONS = {
    400: "the request is not valid",
    401: "no valid token was given, or the repository does not exist",
    403: "access is denied",
    404: "the repository, revision or file does not exist",
    412: "the repository changed concurrently",
    429: "too many requests",
}


@dataclass(frozen=True)
class Snapshot:
    """A source's files on disk. `source` is None for a local directory.

    If the model is in a subdirectory of the requested one, the latter is `parent_directory`.
    """

    directory: Path
    source: Source | None = None
    commit: str | None = None
    parent_directory: Path | None = None

    @property
    def label(self) -> str:
        return self.source.repo if self.source else str(self.directory)

    def build_provenance(self, files: Iterable[Path]) -> Provenance:
        """Hash `files` and verify their pinned digests. The result contains no local path."""
        paths = (file.relative_to(self.directory).as_posix() for file in files)
        hashes = hash_files(self.directory, paths)
        for path, pinned in self.source.sha256.items() if self.source else ():
            if hashes.get(path, pinned) != pinned:
                raise MoonshineError(
                    f"{path} of {self.label} does not match its pinned SHA256. "
                    f"Delete {(self.directory / path).resolve()} and run again."
                )
        return Provenance(self.source and self.source.repo, self.commit, hashes)


def parse_repository(text: str) -> Source | None:
    """Parse OWNER/NAME[@REVISION], or return None."""
    match = _REPOSITORY.fullmatch(text.strip())
    return match and Source(match[1], match[2])


def fetch_snapshot(source: Source, patterns: Sequence[str], hint: str) -> Snapshot:
    """Download the files that match `patterns`, or use the cache if the hub is unreachable."""
    from huggingface_hub import constants, snapshot_download

    with (
        name_write_errors(constants.HF_HUB_CACHE),
        wrap_hub_errors(f"download {source.repo}", hint),
    ):
        directory = Path(
            snapshot_download(source.repo, revision=source.revision, allow_patterns=list(patterns))
        )
    return Snapshot(directory, source, directory.name)


@contextlib.contextmanager
def wrap_hub_errors(action: str, hint: str) -> Iterator[None]:
    """Re-raise the hub client's exceptions as MoonshineError, except disk space errors."""
    try:
        yield
    except MoonshineError:
        raise
    except Exception as error:  # the client raises its HTTP library's errors and RuntimeError too
        if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise
        raise MoonshineError(f"Cannot {action}: {_describe_hub_error(error)}. {hint}") from error


def _describe_hub_error(error: BaseException) -> str:
    while True:
        if status := getattr(getattr(error, "response", None), "status_code", None):
            description = _STATUS_DESCRIPTIONS.get(status, "the request failed")
            reason = f"the server returned {status} ({description})"
            message = _redact_token(getattr(error, "server_message", None) or "")
            return f"{reason} with the message {message!r}" if message else reason
        if type(error).__name__ == "OfflineModeIsEnabled":
            return "it is not in the cache, and HF_HUB_OFFLINE is set"
        if type(error).__module__.startswith("http"):
            return f"the server is unreachable or the connection failed ({type(error).__name__})"
        if error.__cause__ is None:
            return get_first_line(error)
        error = error.__cause__


def _redact_token(message: str) -> str:
    """Remove the hub token from `message`: a server or proxy may echo the request headers."""
    from huggingface_hub import get_token

    if token := get_token():
        message = message.replace(token, "[token]")
    return " ".join(message.split())[:_MAX_MESSAGE_LENGTH]


def is_cached_repository(repo: str) -> bool:
    """Return whether the hub cache has a model from `repo`, which proves that it is a hub id."""
    from huggingface_hub import try_to_load_from_cache

    try:
        return isinstance(try_to_load_from_cache(repo, "config.json"), str)
    except ValueError:
        return False


def fetch_url(url: str, sha256: str, hint: str) -> Path:
    """Download `url`, verify it against `sha256` and return its path in the cache."""
    from huggingface_hub import cached_assets_path, get_session

    path = cached_assets_path("moonshine-export") / sha256
    if path.is_file() and hash_file(path) == sha256:
        return path
    with wrap_hub_errors(f"download {url}", hint):
        # The hub session has root certificates. Moonshine's server requires a named User-Agent.
        response = get_session().get(
            url, headers={"User-Agent": _USER_AGENT}, follow_redirects=True, timeout=30
        )
        response.raise_for_status()
    if hashlib.sha256(response.content).hexdigest() != sha256:
        raise MoonshineError(f"{url} does not match its pinned SHA256. {hint}")
    with tempfile.TemporaryDirectory(dir=path.parent) as temp_directory, name_write_errors(path):
        temp_path = Path(temp_directory, "download")
        temp_path.write_bytes(response.content)
        temp_path.replace(path)
    return path
