"""The pipeline from a streaming checkpoint to validated files in each format."""

import logging
from collections.abc import Sequence
from dataclasses import replace

from ...catalog.identity import resolve_identity
from ...catalog.schema import BuildOptions
from ...runtime.errors import MoonshineError, UsageError
from ...runtime.streaming.contract import CONTRACTS
from ...runtime.streaming.formats import FORMATS, Format
from ...runtime.targets import list_clients
from ...upstream.streaming_source import open_streaming_source
from ...upstream.variants import find_variant
from ...validate.streaming.references import References
from ..finishing import ExportOptions, Outcome
from ..job import create_record, require_choices_apply, run_job
from ..registry import create_build
from .build import StreamingBuild

log = logging.getLogger(__name__)

SDK_OPTIONS = BuildOptions(contract="fast", int8=True, client="moonshine")


def export_streaming(
    variant: str,
    formats: Sequence[str] = (),
    contract: str | None = None,
    int8: bool = False,
    stand_in: bool = False,
    with_upstream: bool = False,
    options: ExportOptions | None = None,
    client: str | None = None,
) -> Outcome:
    """Build and validate one streaming export. Empty `formats` means every installed format.

    If only some formats fail, the export is committed with the rest, and the outcome's `error`
    names the failed ones. With `client="moonshine"`, the export is for Moonshine's SDK instead.
    """
    options = options or ExportOptions()
    overrides = options.build_overrides()
    resolved = find_variant("streaming", variant, any_language=bool(options.checkpoint))
    if client is not None:
        _validate_sdk_options(client, formats, contract, with_upstream)
    contract = contract or ("fast" if int8 else "anira")
    if contract not in CONTRACTS or (int8 and contract != "fast"):
        raise UsageError(f"--contract must be anira or fast (fast with --int8), got {contract!r}.")
    if stand_in and options.checkpoint:
        raise UsageError("--stand-in and --checkpoint are mutually exclusive. Omit one.")
    if with_upstream and (stand_in or options.checkpoint):
        raise UsageError("--with-upstream requires the published weights. Omit it.")
    names = [formats] if isinstance(formats, str) else formats
    selected = [] if client else _select_formats(names, int8)
    source = open_streaming_source(resolved, options.checkpoint, stand_in)
    identity = resolve_identity(resolved, source.provenance, source.snapshots, overrides)
    source = replace(source, variant=identity.variant)
    build_options = SDK_OPTIONS if client else BuildOptions(contract=contract, int8=int8)
    record = create_record(identity, source.provenance, build_options)
    require_choices_apply(options, [record])
    references = References(source, options.audio, with_augmentations=build_options.int8)
    build = create_build(references, build_options, *(() if client else (selected, with_upstream)))
    outcome = run_job(build, record, options, identity)
    if outcome.passed and isinstance(build, StreamingBuild) and build.skipped:
        error = f"{outcome.folder} was written with the other formats. {build.describe_skipped()}"
        return replace(outcome, error=error)
    return outcome


def _validate_sdk_options(
    client: str, formats: Sequence[str], contract: str | None, with_upstream: bool
) -> None:
    if client.strip().lower() not in list_clients("streaming"):
        raise UsageError(
            f"Of the clients, only Moonshine's SDK runs streaming models, and not {client!r}. "
            "Pass --for moonshine, or use the `attention` command."
        )
    if formats or contract or with_upstream:
        raise UsageError("With --for moonshine, omit --format, --contract and --with-upstream.")


def _select_formats(names: Sequence[str], int8: bool) -> list[Format]:
    if unknown := set(names) - set(FORMATS):
        raise UsageError(f"There is no format {min(unknown)!r}. Choose from {', '.join(FORMATS)}.")
    supported = {name: fmt for name, fmt in FORMATS.items() if fmt.has_int8 or not int8}
    if unsupported := set(names) - set(supported):
        raise UsageError(f"--int8 supports {' and '.join(supported)}. Omit {min(unsupported)}.")
    formats = []
    for fmt in (fmt for name, fmt in supported.items() if name in names or not names):
        try:
            fmt.require_installed()
            formats.append(fmt)
        except MoonshineError as error:
            if names:
                raise
            log.info("Not building %s. %s", fmt.name, error)
    return formats
