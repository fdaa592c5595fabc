"""Each target's build and validator classes, and reopening an export's recorded source."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from ..catalog.schema import BuildOptions, Record
from ..catalog.validation_report import ValidationReport
from ..runtime.errors import MoonshineError, UsageError
from ..runtime.files import AnyPath
from ..upstream.attention_source import AttentionSource, open_source
from ..upstream.moonshine_graphs import UPSTREAM_DIRECTORY
from ..upstream.provenance import Provenance
from ..upstream.streaming_source import StreamingSource, open_streaming_source
from ..upstream.variants import Variant, find_variant
from ..validate.attention.check import BundleValidator
from ..validate.attention.reference import BundleReference
from ..validate.clips import load_validation_audio
from ..validate.runner import Validator
from ..validate.streaming.check import StreamingValidator
from ..validate.streaming.moonshine_graphs import check_upstream
from ..validate.streaming.references import References
from ..validate.streaming.sdk_check import SdkValidator
from .attention.build import ExactBuild, FusedBuild
from .job import Build
from .streaming.build import StreamingBuild
from .streaming.sdk import SdkBuild


class Pipeline(NamedTuple):
    """`validator` takes the PyTorch reference and the options. `build` takes the validator."""

    validator: Callable[[Any, BuildOptions], Validator]
    build: Callable[..., Build]


PIPELINES = {
    "exact": Pipeline(BundleValidator, ExactBuild),
    "fused": Pipeline(BundleValidator, FusedBuild),
    "steps": Pipeline(StreamingValidator, StreamingBuild),
    "sdk": Pipeline(SdkValidator, SdkBuild),
}


def create_validator(reference: BundleReference | References, options: BuildOptions) -> Validator:
    return PIPELINES[options.target.pipeline].validator(reference, options)


def create_build(
    reference: BundleReference | References, options: BuildOptions, *arguments: Any
) -> Build:
    validator = create_validator(reference, options)
    return PIPELINES[options.target.pipeline].build(validator, *arguments)


def revalidate_export(
    directory: Path,
    record: Record,
    audio: Sequence[Path],
    checkpoint: AnyPath | None,
    weights: AnyPath | None,
    upstream: bool,
) -> ValidationReport:
    if upstream and record.options.target.pipeline != "steps":
        raise UsageError("--upstream is for streaming exports without --for. Omit it.")
    if record.job == "attention":
        source = reopen_attention_source(record, checkpoint, weights)
        reference = BundleReference(source, load_validation_audio(source.variant.language, audio))
        return create_validator(reference, record.options).run(directory, record.facts)
    if weights:
        raise UsageError("--weights is for attention bundles. Omit it.")
    references = References(reopen_streaming_source(record, checkpoint), audio, record.options.int8)
    report = create_validator(references, record.options).run(directory)
    if upstream and not report.failures and not (directory / UPSTREAM_DIRECTORY).is_dir():
        report.checks += check_upstream(references, record.options, directory)
    return report


def reopen_attention_source(
    record: Record, checkpoint: AnyPath | None, weights: AnyPath | None = None
) -> AttentionSource:
    variant = _get_variant(record)
    if record.source.weights and not weights:
        weights = _get_repository(record.source.weights, "--weights")
    source = open_source(variant, checkpoint or _get_checkpoint(record, variant), weights)
    _require_same_source(record, source)
    return source


def reopen_streaming_source(record: Record, checkpoint: AnyPath | None) -> StreamingSource:
    variant = _get_variant(record)
    if record.stand_in:
        source = open_streaming_source(variant, stand_in=True)
    else:
        source = open_streaming_source(variant, checkpoint or _get_checkpoint(record, variant))
    _require_same_source(record, source)
    return source


def _get_variant(record: Record) -> Variant:
    variant = find_variant(record.job, record.variant, any_language=True)
    return replace(variant, spoken_languages=record.languages or variant.spoken_languages)


def _get_checkpoint(record: Record, variant: Variant) -> str | None:
    """Return None for the variant's pinned source."""
    source = record.source
    pinned = variant.source
    if source.repo == pinned.repo and source.revision == pinned.revision:
        return None
    return _get_repository(source, "--checkpoint")


def _get_repository(source: Provenance, option: str) -> str:
    if not source.repo:
        raise MoonshineError(f"This export was made from a local directory. Pass it as {option}.")
    return f"{source.repo}@{source.revision}"


def _require_same_source(record: Record, source: AttentionSource | StreamingSource) -> None:
    if not source.provenance.is_same_source(record.source):
        raise MoonshineError(
            f"{source.label} is not the source that this export was made from. Pass the one whose "
            "hashes its catalog.json records."
        )
