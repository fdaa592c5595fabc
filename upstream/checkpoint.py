"""Locate the model in a directory or repository written by a trainer."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from ..runtime.errors import MoonshineError
from ..runtime.files import AnyPath
from .adapter import ADAPTER_PATTERNS
from .download import Snapshot, fetch_snapshot, parse_repository
from .metadata import METADATA_PATTERNS
from .variants import Source
from .weights import CHECKPOINT_PATTERNS, find_weight_files, reject_unmerged_adapter

log = logging.getLogger(__name__)

# moonshine-voice's trainer saves the merged model here, next to an adapter in a custom format.
_MERGED_DIRECTORY = "adapted"
_FINE_TUNE_PATTERNS = (
    *ADAPTER_PATTERNS,
    *METADATA_PATTERNS,
    *(f"{_MERGED_DIRECTORY}/{pattern}" for pattern in CHECKPOINT_PATTERNS),
    f"*/{ADAPTER_PATTERNS[0]}",
    "checkpoint-*/*config.json",
)


def open_checkpoint(
    default: Source, checkpoint: AnyPath | None, patterns: Sequence[str], hint: str
) -> Snapshot:
    """Return a snapshot of the directory or repository `checkpoint`, or of `default` if None."""
    if checkpoint is None:
        log.info("Fetching %s, unless it is cached", default.repo)
        return fetch_snapshot(default, patterns, hint)
    if (directory := Path(checkpoint).expanduser()).is_dir():
        snapshot = Snapshot(directory)
    elif directory.exists() or not (source := parse_repository(str(checkpoint))):
        raise MoonshineError(
            f"The checkpoint {checkpoint} is neither a directory nor OWNER/NAME[@REVISION]. "
            "Pass the directory that contains the model's files."
        )
    else:
        patterns = patterns if source.repo == default.repo else [*patterns, *_FINE_TUNE_PATTERNS]
        snapshot = fetch_snapshot(source, patterns, "No local directory has that name. Check it.")
    if subdirectory := _find_model_subdirectory(snapshot):
        snapshot = replace(snapshot, directory=subdirectory, parent_directory=snapshot.directory)
    reject_unmerged_adapter(snapshot.directory, snapshot.label)
    return snapshot


def _find_model_subdirectory(snapshot: Snapshot) -> Path | None:
    """Return the subdirectory that contains the model, if the top level contains none."""
    directory = snapshot.directory
    if find_weight_files(directory) or (directory / ADAPTER_PATTERNS[0]).is_file():
        return None
    if find_weight_files(directory / _MERGED_DIRECTORY):
        return directory / _MERGED_DIRECTORY
    # PEFT saves an adapter whose name is not "default" in a subdirectory of that name.
    configs = sorted(directory.glob(f"*/{ADAPTER_PATTERNS[0]}"))
    names = [path.parent.name for path in configs if not path.match("checkpoint-*/*")]
    if not names or any(directory.rglob("encoder_model*")):
        return None
    if names[1:]:
        raise MoonshineError(
            f"{snapshot.label} contains the adapters {', '.join(names)}. "
            f"Pass the directory of one, such as {directory / names[0]}."
        )
    if snapshot.source:
        patterns = [f"{names[0]}/{name}" for name in (*ADAPTER_PATTERNS, "tokenizer.json")]
        fetch_snapshot(replace(snapshot.source, revision=snapshot.commit), patterns, "Try again.")
    return directory / names[0]


def build_missing_weights_error(snapshot: Snapshot) -> MoonshineError:
    names = [path.name for path in snapshot.directory.glob("checkpoint-*") if path.is_dir()]
    if names:
        names.sort(key=lambda name: (len(name), name))
        return MoonshineError(
            f"{snapshot.label} contains no final model, only {', '.join(names)}. "
            f"Pass one of those directories, such as {snapshot.directory / names[-1]}."
        )
    if any(snapshot.directory.glob("pytorch_model*.bin")):
        return MoonshineError(
            f"{snapshot.label} has only pickled weights, which could run code. "
            "Save the model again with save_pretrained, which writes model.safetensors."
        )
    return MoonshineError(
        f"{snapshot.label} has no weights (model.safetensors). "
        "Pass a directory written by save_pretrained."
    )
