"""Revalidating an export, and selecting its alignment heads on a user's speech."""

import logging
from collections.abc import Iterable
from dataclasses import asdict
from pathlib import Path

from ..catalog.card import read_recorded_config
from ..catalog.catalog import Catalog, get_file_sizes
from ..catalog.schema import Alignment
from ..catalog.staging import amend_directory
from ..catalog.validation_report import ValidationReport, build_check
from ..catalog.verify import find_corruption, require_intact
from ..runtime.attention.layout import SCRIPT_FILE
from ..runtime.audio.manifest import find_clips
from ..runtime.errors import MoonshineError
from ..runtime.files import CATALOG_FILE, AnyPath, to_paths
from ..runtime.opening import open_export
from .alignment_heads import select_alignment_heads
from .attention.script import update_script
from .finishing import Outcome, store_runtime_config, write_records

log = logging.getLogger(__name__)

_RESTORE_HINT = (
    "Export it again, or run `catalog write` if you changed only files that are not models."
)


def check_export(
    folder: AnyPath,
    audio: AnyPath | Iterable[AnyPath] = (),
    record: bool = False,
    checkpoint: AnyPath | None = None,
    weights: AnyPath | None = None,
    upstream: bool = False,
) -> Outcome:
    """Validate `folder` against its recorded source. Write the report only if `record` is set."""
    folder = Path(folder)
    catalog = Catalog.read(folder / CATALOG_FILE)
    stored = catalog.get_root_record(folder)
    if record:
        require_intact(folder, _RESTORE_HINT)
    # `calibrate` shares this module, and needs none of the libraries that the registry imports.
    from .registry import revalidate_export

    report = revalidate_export(folder, stored, to_paths(audio), checkpoint, weights, upstream)
    report.stand_in = stored.stand_in
    if problems := find_corruption(folder):
        paths = [problem.path for problem in problems]
        report.checks.append(build_check("catalog", paths, error=", ".join(map(str, problems))))
    if record:
        with amend_directory(folder, catalog) as staged:
            if SCRIPT_FILE in catalog.paths:
                update_script(staged / SCRIPT_FILE)
            write_records(staged, stored, report)
    return Outcome(folder, report, get_file_sizes(folder))


def calibrate_export(directory: Path, audio: Iterable[Path]) -> Alignment:
    """Select the alignment heads on `audio`, and store the best, which may be the current ones."""
    catalog = Catalog.read(directory / CATALOG_FILE)
    record = catalog.get_root_record(directory)
    clips = find_clips(audio)
    require_intact(directory, _RESTORE_HINT)
    model = open_export(directory)
    if not model.has_attention:
        raise MoonshineError(f"{directory} returns no attention. Export it with --contract fast.")
    if not any(clip.words for clip in clips):
        raise MoonshineError(
            'No clip has word timestamps. Add to each line of the manifest "words": '
            '[{"text": "hello", "start": 0.2, "end": 0.6}, ...], in seconds.'
        )
    alignment = select_alignment_heads(model, clips)
    if not alignment.held_out_error_ms:
        raise MoonshineError(
            f"Nothing was changed: {alignment.note}. "
            "Pass at least three clips of 12 words each, with timestamps in seconds."
        )
    with amend_directory(directory, catalog) as staged:
        config = read_recorded_config(staged, record) | {"alignment": asdict(alignment)}
        updated = store_runtime_config(staged, record.with_choices(alignment), config)
        write_records(staged, updated, ValidationReport.read(staged))
    if record.options.target.has_sdk_map:
        log.info("This affects the word timestamps of `transcribe` and `align`, not the SDK's")
    return alignment
