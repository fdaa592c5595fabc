"""The commands that build and check exports."""

import shlex
import shutil
import sys
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer
from typer import Option

from ..runtime.errors import escape_controls, print_message
from ..runtime.streaming.contract import ContractName
from ..runtime.streaming.formats import FORMATS
from ..runtime.targets import list_clients
from .options import (
    BaseModel,
    CheckAudio,
    Checkpoint,
    Choices,
    ExportDirectory,
    Force,
    Json,
    Language,
    LicenseFile,
    LicenseId,
    Name,
    Out,
    RecordedCheckpoint,
    VariantName,
    Weights,
)
from .terminal import print_json, print_line, print_table

if TYPE_CHECKING:
    from ..catalog.validation_report import Check, ValidationReport
    from ..export.finishing import Outcome

_FAILURE_HINT = "That export was discarded; any earlier one is unchanged. See docs/validation.md."
_PROGRAM = "moonshine-export"


def attention(
    variant: VariantName,
    profile: Annotated[
        Literal["exact", "fast"] | None,
        Option(help="Ship fast; exact keeps the source's ONNX graphs.  [default: both]"),
    ] = None,
    clients: Annotated[
        list[str] | None,
        Option(
            "--for",
            metavar="CLIENT",
            help=f"Only the files for one of {', '.join(list_clients())}. May be repeated.",
            autocompletion=lambda: list_clients(),
        ),
    ] = None,
    checkpoint: Checkpoint = None,
    weights: Weights = None,
    out: Out = Path("out"),
    audio: CheckAudio = None,
    name: Name = None,
    language: Language = None,
    base_model: BaseModel = None,
    license_id: LicenseId = None,
    license_file: LicenseFile = None,
    choices: Choices = None,
    force: Force = False,
    as_json: Json = False,
) -> None:
    """Export Moonshine Base or Tiny, with word timestamps."""
    from ..upstream.variants import find_variant

    find_variant("attention", variant, any_language=bool(checkpoint))
    from ..catalog.schema import PROFILES
    from ..export.attention.pipeline import export_attention
    from ..export.finishing import ExportOptions

    options = ExportOptions(
        checkpoint,
        out,
        audio or (),
        license_file,
        force,
        choices,
        name,
        language,
        license_id,
        base_model,
    )
    profiles = [profile] if profile else PROFILES
    client_names = [client for value in clients or () for client in value.split(",")]
    outcomes = export_attention(variant, profiles, options, weights, client_names)
    report_outcomes(outcomes, as_json, _FAILURE_HINT)
    if not as_json:
        print_next_steps(outcomes[-1], checkpoint)


def streaming(
    variant: VariantName,
    formats: Annotated[
        list[str] | None,
        Option(
            "--format",
            metavar="FORMAT",
            help=f"One of {', '.join(FORMATS)}. May be repeated.  [default: all installed]",
            autocompletion=lambda: list(FORMATS),
        ),
    ] = None,
    contract: Annotated[
        ContractName | None,
        Option(help="Graph signatures: anira's, or fast, with word timestamps.  [default: anira]"),
    ] = None,
    client: Annotated[
        str | None,
        Option("--for", metavar="CLIENT", help="With moonshine, the files for Moonshine's SDK."),
    ] = None,
    int8: Annotated[
        bool, Option("--int8", help="Int8 weights, in the fast contract, for onnx and xnnpack.")
    ] = False,
    stand_in: Annotated[
        bool, Option("--stand-in", help="Random weights of the real shapes, to test the export.")
    ] = False,
    with_upstream: Annotated[
        bool, Option("--with-upstream", help="Add Moonshine's own graphs, under upstream/.")
    ] = False,
    checkpoint: Checkpoint = None,
    out: Out = Path("out"),
    audio: CheckAudio = None,
    name: Name = None,
    language: Language = None,
    base_model: BaseModel = None,
    license_id: LicenseId = None,
    license_file: LicenseFile = None,
    choices: Choices = None,
    force: Force = False,
    as_json: Json = False,
) -> None:
    """Export a Moonshine Streaming model, for live transcription."""
    from ..upstream.variants import find_variant

    find_variant("streaming", variant, any_language=bool(checkpoint))
    from ..export.finishing import ExportOptions
    from ..export.streaming.pipeline import export_streaming

    options = ExportOptions(
        checkpoint,
        out,
        audio or (),
        license_file,
        force,
        choices,
        name,
        language,
        license_id,
        base_model,
    )
    outcome = export_streaming(
        variant, formats or (), contract, int8, stand_in, with_upstream, options, client
    )
    report_outcomes([outcome], as_json, _FAILURE_HINT)
    if not as_json:
        print_next_steps(outcome, checkpoint)


def check(
    directory: ExportDirectory,
    audio: CheckAudio = None,
    record: Annotated[bool, Option("--record", help="Store the results in DIR.")] = False,
    checkpoint: RecordedCheckpoint = None,
    weights: Weights = None,
    upstream: Annotated[
        bool, Option("--upstream", help="Also check Moonshine's own streaming graphs.")
    ] = False,
    as_json: Json = False,
) -> None:
    """Run an export's checks again."""
    from ..export.recheck import check_export

    outcome = check_export(directory, audio or (), record, checkpoint, weights, upstream)
    report_outcomes([outcome], as_json, "Do not ship these files. Export them again.")


def recover(
    variant: VariantName,
    output: Annotated[Path, Option("--output", "-o", metavar="DIR", help="Must be new or empty.")],
    checkpoint: Checkpoint = None,
    language: Language = None,
    base_model: BaseModel = None,
    license_id: LicenseId = None,
    license_file: LicenseFile = None,
    as_json: Json = False,
) -> None:
    """Write Base or Tiny as a transformers checkpoint, to fine-tune."""
    from ..export.finishing import ExportOptions
    from ..export.recovery import recover_model

    options = ExportOptions(
        checkpoint,
        license=license_file,
        language=language,
        license_id=license_id,
        base_model=base_model,
    )
    max_error = recover_model(variant, output, options)
    if as_json:
        print_json({"folder": str(output), "deviation": max_error})
    elif max_error is None:
        print_line(f"{output}: written. The source has no float graphs to compare it with.")
    else:
        print_line(f"{output}: written. Normalized max error against the source: {max_error:.1e}.")


def list_variants(as_json: Json = False) -> None:
    """Show the variants, their sources and licences."""
    from ..upstream.variants import MIT, VARIANTS

    if as_json:
        entries = [
            {"command": v.job, "variant": v.name, "repo": v.source.repo}
            | {"revision": v.source.revision, "license": v.license}
            | {"tokens_per_second": v.tokens_per_second}
            for v in VARIANTS
        ]
        print_json(entries)
        return
    rows = []
    for variant in VARIANTS:
        source = f"{variant.source.repo}@{(variant.source.revision or 'main')[:7]}"
        license_name = MIT if variant.license == MIT else "Community"
        rows.append((variant.job, variant.name, license_name, source))
    print_table(("Command", "Variant", "Licence", "Source"), rows)


def report_outcomes(outcomes: Sequence[Outcome], as_json: bool, failure_hint: str) -> None:
    """Print each outcome, and exit with status 1 if any failed."""
    if as_json:
        print_json(list(map(_serialize_outcome, outcomes)))
    for outcome in outcomes:
        if not as_json:
            _print_outcome(outcome)
        sys.stdout.flush()
        if outcome.error:
            print_message(f"error: {outcome.error}")
        elif outcome.verdict and not outcome.passed:
            for check in outcome.verdict.failures:
                location = "/".join([outcome.folder.name, *check.files[-1:]])
                print_message(f"error: {location}: {check.name}: {check.note}")
            print(failure_hint, file=sys.stderr)
    if not all(outcome.passed for outcome in outcomes):
        raise typer.Exit(1)


def _serialize_outcome(outcome: Outcome) -> dict[str, object]:
    return {
        "folder": str(outcome.folder),
        "passed": outcome.passed,
        "error": outcome.error or None,
        "sizes": outcome.sizes,
        "validation": outcome.verdict and outcome.verdict.to_json(),
    }


def print_next_steps(outcome: Outcome, checkpoint: str | None = None) -> None:
    directory = shlex.quote(str(outcome.folder))
    # Under make, the program is not on the PATH.
    is_on_path = shutil.which(_PROGRAM) or Path(sys.argv[0]).name != _PROGRAM
    program = _PROGRAM if is_on_path else shlex.quote(sys.argv[0])
    wavs = (outcome.folder / path for path in outcome.sizes or () if path.endswith(".wav"))
    audio = shlex.quote(str(next(wavs, "YOUR_RECORDING")))
    print()
    print_line(f"Try it:    {program} transcribe {directory} {audio}")
    if outcome.verdict and outcome.verdict.stand_in:
        print("For files that you can ship, export again without --stand-in (STAND_IN=1).")
        return
    # An export records no local path, so `evaluate` needs --checkpoint again.
    is_local = checkpoint and Path(checkpoint).expanduser().is_dir()
    source = f" --checkpoint {shlex.quote(checkpoint)}" if checkpoint and is_local else ""
    print_line(f"Score it:  {program} evaluate {directory}{source} --audio YOUR_TRANSCRIBED_SPEECH")
    print_line(f"Ship it:   {outcome.folder / 'README.md'} shows how to load the files in an app.")


def _print_outcome(outcome: Outcome) -> None:
    from ..catalog.summary import (
        METRIC_COLUMNS,
        STAND_IN_WARNING,
        build_metric_rows,
        format_size,
        group_sizes,
    )

    report = outcome.verdict
    if report is None:
        return
    print(f"\n{escape_controls(outcome.folder)} {_summarize_checks(report)}")
    if report.stand_in:
        print(STAND_IN_WARNING)
    checked = {name for check in report.checks for name in check.files}
    sizes = group_sizes(outcome.sizes or {})
    files = [
        (path, format_size(size), report.get_status(path))
        for path, size in sizes.items()
        if path in checked
    ]
    print()
    print_table(("File", "Size", "Checks"), files)
    if rows := build_metric_rows(report):
        print("\nAgainst the PyTorch model, on the validation audio (lower is closer):")
        print_table(METRIC_COLUMNS, rows)
    notes = (check.note for check in report.checks if _is_note_shown(check))
    for note in dict.fromkeys(filter(None, notes)):
        print_line(f"Note: {note}.")


def _is_note_shown(check: Check) -> bool:
    """A failure's note is printed as an error, and some notes belong only in validation.json."""
    explains_thresholds = check.name == "agreement with PyTorch" and check.limits
    return check.status != "failed" and not explains_thresholds and check.name != "delegation"


def _summarize_checks(report: ValidationReport) -> str:
    counts = Counter(check.status for check in report.checks)
    if not report.passed:
        return f"FAILED {counts['failed']} of its {counts.total()} checks."
    if counts["not run"]:
        passed = f"passed {counts['passed']} of its {counts.total()} checks"
        return f"{passed}. The rest were not run: see the notes."
    return f"passed all {counts['passed']} checks."
