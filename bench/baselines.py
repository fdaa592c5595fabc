"""The baselines of a bundle's benchmark: the other profile and the source ONNX graphs."""

from dataclasses import dataclass, replace
from pathlib import Path

from ..catalog.catalog import find_record, read_record
from ..catalog.schema import PROFILES, BuildOptions, Record
from ..export.attention.build import save_exact
from ..export.registry import reopen_attention_source
from ..graph.onnx_file import find_data_files, serialize_model
from ..graph.ort_file import load_graph, save_optimized
from ..runtime.attention.layout import BUNDLE
from ..runtime.errors import MoonshineError
from .timing import Report

FAST = "fast"
EXACT = "exact"
# The earlier export that --baseline names. It does not count as a peer in the speedup columns.
BASELINE = "baseline"
FLOAT_SOURCE = "parent float"
QUANTIZED_SOURCE = "parent quantized"
_ORDER = (FAST, EXACT, QUANTIZED_SOURCE, FLOAT_SOURCE)


@dataclass(frozen=True)
class Candidate:
    encoder: Path
    decoder: Path
    directory: Path | None = None

    @classmethod
    def from_directory(cls, directory: Path) -> Candidate:
        layout = read_record(directory).options.target.layout
        return cls(directory / layout.encoder, directory / layout.decoders[0], directory)

    @property
    def megabytes(self) -> float:
        return (self.encoder.stat().st_size + self.decoder.stat().st_size) / 1e6


def find_candidates(
    directory: Path, checkpoint: str | None, temp_directory: Path, report: Report
) -> dict[str, Candidate]:
    """Return the available profiles and source graphs. List the missing ones in `report.notes`."""
    record = read_record(directory)
    candidates = {f"{record.options.profile}": Candidate.from_directory(directory)}
    for profile in PROFILES:
        if profile not in candidates and (
            sibling := find_sibling_export(directory, record, BuildOptions(profile))
        ):
            candidates[profile] = Candidate.from_directory(sibling)
    try:
        source = reopen_attention_source(record, checkpoint)
    except MoonshineError as error:
        report.notes.append(f"Skipped the source graphs: {error}")
        return candidates
    if EXACT not in candidates and source.source_graphs:
        (temp_directory / EXACT).mkdir()
        save_exact(temp_directory / EXACT, source.source_graphs)
        candidates[EXACT] = Candidate(
            *(temp_directory / EXACT / name for name in BUNDLE.graphs[:2])
        )
    for name, files in (
        (QUANTIZED_SOURCE, source.quantized_graphs),
        (FLOAT_SOURCE, source.float_graphs),
    ):
        if files:
            candidates[name] = Candidate(*files)
    if missing := [name for name in _ORDER if name not in candidates]:
        report.notes.append(f"Skipped, not in the source or a sibling export: {', '.join(missing)}")
    return {name: candidates[name] for name in _ORDER if name in candidates}


def find_sibling_export(directory: Path, record: Record, options: BuildOptions) -> Path | None:
    """Return the sibling of `directory` built from the source of `record` with `options`."""
    expected = replace(record, options=options)
    sibling = directory.resolve().with_name(expected.directory_name)
    actual = find_record(sibling, record.source)
    return sibling if actual and actual.is_same_build(expected) else None


def save_as_published(source: Path, destination: Path) -> None:
    """Save `source` as Moonshine publishes its graphs: an .ort has extended optimizations."""
    if source.suffix == destination.suffix and not find_data_files(source):
        destination.symlink_to(source.resolve())
    elif destination.suffix == ".onnx":
        destination.write_bytes(serialize_model(load_graph(source)))
    else:
        save_optimized(source, destination)
