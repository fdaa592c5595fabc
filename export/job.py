"""The job that every export runs: stage, build, describe, validate and record."""

import importlib.metadata
import logging
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path

from ..catalog.catalog import (
    ROOT,
    Catalog,
    describe_files,
    get_file_sizes,
    list_files,
    merge_evaluations,
)
from ..catalog.identity import Identity, write_license_files
from ..catalog.schema import USER_SPEECH, BuildOptions, Choices, Record
from ..catalog.staging import Staging, stage_directory
from ..catalog.validation_report import ValidationReport
from ..runtime.errors import MoonshineError, describe_error
from ..runtime.files import CATALOG_FILE
from ..upstream.metadata import CARD_FILE
from ..upstream.provenance import Provenance
from ..validate.runner import Validator
from .finishing import ExportOptions, Outcome, write_records
from .mixed_precision import Quantizer, find_failed_metrics

log = logging.getLogger(__name__)
_TOOLS = ("moonshine-export", "numpy", "onnx", "onnx-ir", "onnxruntime", "torch", "transformers")


class Build:
    """The steps that are specific to one pipeline. Each returns the updated record."""

    validator: Validator
    # None if the export is not quantized here.
    quantizer: Quantizer | None = None

    def prepare(self, directory: Path, record: Record, previous: Path | None) -> Record:
        """Write all that precision does not affect. `previous` is the same source's old export."""
        raise NotImplementedError

    def write_models(self, directory: Path, record: Record) -> Record:
        """Write the models at the record's precisions. A float fallback calls it again."""
        raise NotImplementedError

    def describe(self, directory: Path, record: Record) -> Record:
        """Write the files that describe the saved models, which it must not change."""
        raise NotImplementedError

    def drop_failed(self, directory: Path, report: ValidationReport, can_search: bool) -> bool:
        """Remove optional parts that failed validation, and return whether there were any."""
        return False


def create_record(identity: Identity, source: Provenance, options: BuildOptions) -> Record:
    variant = identity.variant
    has_default_languages = variant.languages == replace(variant, spoken_languages=()).languages
    return Record(
        variant.job,
        variant.name,
        identity.license,
        source,
        options,
        tools=get_tool_versions([*_TOOLS, "peft"] if source.base else _TOOLS),
        name=identity.name,
        languages=() if has_default_languages else variant.languages,
        fine_tune=identity.fine_tune,
    )


def get_tool_versions(names: Iterable[str]) -> dict[str, str]:
    return {name: importlib.metadata.version(name) for name in names}


def run_job(build: Build, record: Record, options: ExportOptions, identity: Identity) -> Outcome:
    """Build one export directory. Errors are returned in the outcome instead of raised."""

    def find_conflict(existing: Catalog) -> str | None:
        old = existing.exports.get(ROOT)
        if not old or not old.source.is_same_source(record.source):
            return "holds an export from another source (pass --name to keep both)"
        # A --name can end in another target's directory suffix.
        return None if old.options == record.options else "holds an export of another target"

    destination = options.out / record.job / record.directory_name
    try:
        with stage_directory(destination, options.force, find_conflict) as staging:
            outcome = _build_staged(staging, build, record, options, identity)
            if outcome.passed:
                staging.commit()
            return replace(outcome, folder=destination)
    except (MoonshineError, OSError) as error:
        return Outcome(destination, error=describe_error(error))


def _build_staged(
    staging: Staging, build: Build, record: Record, options: ExportOptions, identity: Identity
) -> Outcome:
    directory = staging.directory
    replaced = _read_replaced_catalog(staging.destination)
    old = replaced.exports[ROOT] if replaced else None
    if old and not old.source.is_same_source(record.source):
        old = None
    record = replace(record, choices=_find_reusable_choices(options.choices, record, old))
    if replaced and any((card := replaced.read_card(staging.destination)).user_text):
        (directory / CARD_FILE).write_bytes(card.render())
    is_searchable = record.choices.precisions is None
    record = build.prepare(directory, record, staging.destination if old else None)
    quantizer = build.quantizer if is_searchable else None
    built_record = build.write_models(directory, record)
    while not (
        report := _validate_and_record(directory, build, built_record, identity, replaced)
    ).passed:
        failed, precisions = find_failed_metrics(report.failures), record.choices.precisions or {}
        if quantizer and (fallback := quantizer.search_mixed_precision(precisions, failed)):
            record = record.with_choices(precisions=fallback)
            built_record = build.write_models(directory, record)
        elif not build.drop_failed(directory, report, can_search=quantizer is not None):
            break
    return Outcome(directory, report, get_file_sizes(directory))


def _read_replaced_catalog(directory: Path) -> Catalog | None:
    """Return the catalog of the export in `directory`, whatever its source, if there is one."""
    try:
        catalog = Catalog.read(directory / CATALOG_FILE)
    except MoonshineError:
        return None
    return catalog if ROOT in catalog.exports else None


def _copy_evaluations(directory: Path, record: Record, replaced: Catalog) -> Record:
    old = replaced.exports[ROOT]
    files = describe_files(directory, list_files(directory)) if old.evaluations else []
    record = merge_evaluations(record, files, old, replaced.files)
    for item in (item for item in old.evaluations if item not in record.evaluations):
        log.info("Dropping the evaluation on %r, because the models have changed", item.data)
    return record


def _validate_and_record(
    directory: Path, build: Build, record: Record, identity: Identity, replaced: Catalog | None
) -> ValidationReport:
    """Describe and validate `directory`, and write its records if it passes."""
    deferred_error = None
    try:
        record = build.describe(directory, record)
    except MoonshineError as error:
        # `describe` runs the models. If one is broken, validation gives the more specific error.
        deferred_error = error
    report = replace(build.validator.run(directory, record.facts), stand_in=record.stand_in)
    if report.passed:
        if deferred_error:
            raise deferred_error
        write_license_files(directory, identity, record.changes)
        if replaced:
            record = _copy_evaluations(directory, record, replaced)
        write_records(directory, record, report)
    return report


def require_choices_apply(options: ExportOptions, records: Sequence[Record]) -> None:
    """Require `options.choices` to match one of `records`. The others are built without it."""
    if options.choices and not any(_read_choices(options.choices, record) for record in records):
        names = " or ".join(record.directory_name for record in records)
        raise MoonshineError(
            f"{options.choices} records no build of {names} from this source. "
            "Pass the catalog of that build."
        )


def _read_choices(catalog: Path, record: Record) -> Choices | None:
    path = catalog / CATALOG_FILE if catalog.is_dir() else catalog
    builds = Catalog.read(path).exports.values()
    return next((build.choices for build in builds if build.is_same_build(record)), None)


def _find_reusable_choices(catalog: Path | None, record: Record, old: Record | None) -> Choices:
    """Return the choices to reuse: those in `catalog`, or an alignment from a user's speech."""
    if catalog and (choices := _read_choices(catalog, record)):
        return choices
    if old and old.choices.alignment and old.choices.alignment.calibrated_on == USER_SPEECH:
        # Keep `client_alignment` too, although it was not selected on the user's speech.
        return replace(old.choices, precisions=None)
    return Choices()
