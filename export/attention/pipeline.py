"""The pipeline from a checkpoint to validated attention bundles."""

import logging
from collections.abc import Sequence
from dataclasses import replace

from ...catalog.identity import resolve_identity
from ...catalog.schema import PROFILES, BuildOptions, Profile
from ...runtime.errors import MoonshineError, UsageError
from ...runtime.files import AnyPath
from ...runtime.targets import list_clients
from ...upstream.attention_source import AttentionSource, open_source
from ...upstream.variants import find_variant
from ...validate.attention.reference import BundleReference
from ...validate.clips import load_validation_audio
from ..finishing import ExportOptions, Outcome
from ..job import create_record, require_choices_apply, run_job
from ..registry import create_build

log = logging.getLogger(__name__)


def export_attention(
    variant: str,
    profiles: Sequence[str] = PROFILES,
    options: ExportOptions | None = None,
    weights: AnyPath | None = None,
    clients: Sequence[str] = (),
) -> list[Outcome]:
    """Build and validate one export per profile or, if `clients` is given, one per client.

    A failed export does not prevent the others.
    """
    options = options or ExportOptions()
    overrides = options.build_overrides()
    resolved = find_variant("attention", variant, any_language=bool(options.checkpoint))
    requested = {profiles} if isinstance(profiles, str) else set(profiles)
    if unknown := requested - set(PROFILES):
        raise UsageError(f"There is no profile {min(unknown)!r}. Choose exact or fast.")
    client_names = _parse_clients([clients] if isinstance(clients, str) else clients)
    if client_names and "fast" not in requested:
        raise UsageError("An export for a client uses the fast profile. Omit --profile.")
    requested = {"fast"} if client_names else requested
    source = open_source(resolved, options.checkpoint, weights)
    identity = resolve_identity(resolved, source.provenance, source.snapshots, overrides)
    source = replace(source, variant=identity.variant)
    audio = load_validation_audio(source.variant.language, options.audio)
    reference = BundleReference(source, audio)
    supported = _filter_profiles(source, [name for name in PROFILES if name in requested])
    targets = [BuildOptions("fast", client=client) for client in client_names]
    targets = targets or [BuildOptions(profile) for profile in supported]
    records = [create_record(identity, source.provenance, target) for target in targets]
    require_choices_apply(options, records)
    reference.load_pytorch()

    outcomes, build = [], None
    for record in records:
        build = create_build(reference, record.options, build)
        outcomes.append(run_job(build, record, options, identity))
    return outcomes


def _parse_clients(names: Sequence[str]) -> list[str]:
    normalized = {name.strip().lower().replace(".", "-").replace("_", "-") for name in names}
    clients = list_clients()
    if unknown := normalized - set(clients):
        raise UsageError(f"There is no client {min(unknown)!r}. Choose from {', '.join(clients)}.")
    return [client for client in clients if client in normalized]


def _filter_profiles(source: AttentionSource, requested: list[Profile]) -> list[Profile]:
    if source.source_graphs is None:
        unsupported = "exact"
        missing = "decoder_model_merged.onnx" if source.unmerged_graphs else "merged ONNX graphs"
        reason = f"has no {missing}, which the exact profile reproduces"
    elif not (source.has_pytorch_files or source.graphs_with_weights):
        unsupported = "fast"
        reason = "has no float weights, which the fast profile is built from (--weights)"
    else:
        return requested
    supported: list[Profile] = [profile for profile in requested if profile != unsupported]
    if not supported:
        raise MoonshineError(f"{source.label} {reason}. Use the other profile.")
    if supported != requested:
        log.info("%s %s. Building only %s.", source.label, reason, supported[0])
    return supported
