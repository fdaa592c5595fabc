"""The checks that a streaming export must pass, run on its saved files."""

import importlib.metadata
import logging
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from ...catalog.catalog import list_files
from ...catalog.schema import BuildOptions
from ...catalog.validation_report import Check, Metric, ValidationReport, build_check, contains_path
from ...runtime.decoding import AlignmentHeads, find_config_mismatch
from ...runtime.engine import Engine, TensorSpec, describe_signature
from ...runtime.errors import MoonshineError, get_first_line
from ...runtime.files import CONFIG_FILE, TOKENIZER_FILE, read_json, round_trip_json
from ...runtime.native_output import suppress_native_output
from ...runtime.streaming.contract import ENCODER, Contract
from ...runtime.streaming.formats import Format, find_formats
from ...runtime.streaming.model import build_streaming_config
from ...upstream.moonshine_graphs import UPSTREAM_DIRECTORY
from ...upstream.provenance import hash_files
from ..clients.requirements import find_order_mismatch
from ..runner import Spec, Stage, run_stages, strip_directory
from ..scoring import compute_error_rate
from ..thresholds import WORDS_DIFFERING
from ..weights import find_weight_mismatch
from ..weights.expected import expect_streaming_decoder, expect_streaming_encoder
from .closed_loop import FLOAT_TOLERANCE, WHOLE_LOOP, ClosedLoop, LoopResults
from .moonshine_graphs import check_upstream
from .probes import measure_channels, measure_embedding
from .programs import HAS_APPLE_RUNTIME, check_program, has_native_engine, load_substitute_engine
from .references import References

log = logging.getLogger(__name__)

_NO_APPLE_RUNTIME = (
    "Apple's runtime did not run the Core ML files; their saved programs were evaluated"
)
_NO_DELEGATE = "this Mac is virtual, so the model inside each .pte ran on Core ML's CPU alone"


class StreamingValidator:
    def __init__(self, references: References, options: BuildOptions) -> None:
        self.references = references
        self.options = options
        self.source = references.source
        self.contract = self.source.build_contract(options.contract or "anira")
        self.int8 = options.int8
        self._checks_by_content: dict[tuple[tuple[str, str], ...], list[Check]] = {}

    def run(
        self, directory: Path, runtime_config: dict[str, Any] | None = None
    ) -> ValidationReport:
        formats = find_formats(directory, self.contract)
        for fmt in formats:
            fmt.require_installed()
        find_error = partial(self.source.tokenizer.find_file_mismatch, directory / TOKENIZER_FILE)
        specs = [
            Spec("tokenizer", [TOKENIZER_FILE], find_error),
            Spec(CONFIG_FILE, [CONFIG_FILE], partial(self._find_config_error, directory)),
        ]
        report = ValidationReport(list(run_stages(directory, [specs])))
        for fmt in formats:
            # When one format is dropped or rebuilt, the others need not be run again.
            names = fmt.list_files(self.contract)
            paths = (path for path in list_files(directory) if contains_path(names, path))
            content = tuple(hash_files(directory, paths).items())
            if content not in self._checks_by_content:
                self._checks_by_content[content] = self.check_format(directory, fmt)
            report.checks += self._checks_by_content[content]
        if not self.contract.is_fast:
            report.checks.append(_check_anira(self.contract))
        report.checks += self.references.language_checks
        if (directory / UPSTREAM_DIRECTORY).is_dir() and not report.failures:
            report.checks += check_upstream(self.references, self.options, directory)
        return report

    def check_format(self, directory: Path, fmt: Format) -> list[Check]:
        log.info("Checking %s against transformers", fmt.name)
        checks: list[Check] = []
        try:
            with suppress_native_output():
                checks += run_stages(directory, self._iter_stages(directory, fmt))
        except Exception as error:  # whatever a runtime raises, the other formats still run
            cause = error if isinstance(error, MoonshineError) else get_first_line(error)
            name, files = f"{fmt.name} loads and runs", fmt.list_files(self.contract)
            checks.append(build_check(name, files, error=strip_directory(cause, directory)))
        return checks

    def _iter_stages(self, directory: Path, fmt: Format) -> Iterator[Stage]:
        files, graphs = fmt.list_files(self.contract), fmt.get_signatures(self.contract)
        engines = {graph: self._load_engine(directory, fmt, graph) for graph in graphs}
        find_error = partial(self._find_signature_error, fmt, engines)
        yield [Spec(f"{fmt.name} tensors", files, find_error)]
        yield self._iter_checks(directory, fmt, engines)

    def _iter_checks(
        self, directory: Path, fmt: Format, engines: dict[str, Engine]
    ) -> Iterator[Spec | Check]:
        for name in fmt.list_files(self.contract):
            yield from check_program(directory, name) if name.endswith(".pte") else ()
        if _has_readable_weights(fmt):
            yield from (self._make_weight_spec(directory, fmt, graph) for graph in engines)
        results = self._run_loop(fmt, engines)
        yield self._check_loop(fmt, results)
        if self.int8 and not results.first_mismatch:
            yield from (self._check_graph(fmt, graph, engines, results) for graph in engines)

    def _find_config_error(self, directory: Path) -> str:
        config = read_json(directory / CONFIG_FILE)
        Contract.from_config(config, directory / CONFIG_FILE)
        AlignmentHeads.from_config(config, directory / CONFIG_FILE)
        is_stand_in = self.source.provenance.stand_in is not None
        runtime_config = build_streaming_config(self.contract, self.int8, is_stand_in)
        graphs = self.contract.get_signatures(largest_only=True) | self.contract.get_signatures()
        names = config.get("graphs", {})
        listed = {name: describe_signature(graphs[name]) for name in graphs if name in names}
        return find_config_mismatch(config, round_trip_json(runtime_config | {"graphs": listed}))

    def _load_engine(self, directory: Path, fmt: Format, graph: str) -> Engine:
        if has_native_engine(fmt):
            return fmt.load(directory, self.contract, graph, 0)
        signature = fmt.get_signatures(self.contract)[graph]
        return load_substitute_engine(directory / fmt.get_path(graph), signature)

    def _find_signature_error(self, fmt: Format, engines: dict[str, Engine]) -> str:
        """anira binds by position. Swapped tensors of one shape fail later, in the closed loop."""
        for graph, sides in fmt.get_signatures(self.contract).items():
            actual = (engines[graph].inputs, engines[graph].outputs)
            for side, specs, expected in zip(("input", "output"), actual, sides, strict=True):
                error = find_order_mismatch(side, specs, [spec.name for spec in expected])
                if error := error or _find_type_mismatch(specs, expected):
                    return f"{graph}: {error}"
        return ""

    def _make_weight_spec(self, directory: Path, fmt: Format, graph: str) -> Spec:
        model = self.source.model
        if graph == ENCODER:
            expected = expect_streaming_encoder(model, self.contract)
        else:
            expected = expect_streaming_decoder(model)
        find_error = partial(find_weight_mismatch, directory / fmt.get_path(graph), expected)
        files = fmt.list_graph_files(self.contract, graph)
        return Spec("stored weights", files, find_error, reference="transformers'")

    def _run_loop(self, fmt: Format, engines: dict[str, Engine]) -> LoopResults:
        loop = ClosedLoop(
            self.contract,
            fmt.get_buckets(self.contract),
            engines,
            len(self.source.pieces),
            exact=not self.int8,
            sparse=fmt.is_core_ml and not HAS_APPLE_RUNTIME,
        )
        for segment, reference in self.references:
            if not loop.results.first_mismatch:
                loop.run(reference, segment.label, segment.condition)
        return loop.results

    def _check_loop(self, fmt: Format, results: LoopResults) -> Check:
        error = results.first_mismatch
        if not error and not any(expected for _, expected in results.transcripts):
            error = "the clips gave no tokens; pass speech in the model's language with --audio"
        if self.int8:
            metrics = results.errors[WHOLE_LOOP].get_metrics()
        else:
            errors = results.max_errors.items()
            metrics = [Metric(f"{side} deviation", e, FLOAT_TOLERANCE) for side, e in errors]
        to_text = self.source.tokenizer.text
        error_rate = compute_error_rate(
            [to_text(expected) for _, expected in results.transcripts],
            [to_text(actual) for actual, _ in results.transcripts],
            self.source.variant.language,
        )
        metrics += [Metric(WORDS_DIFFERING, error_rate), Metric("calls", results.calls)]
        files = fmt.list_files(self.contract)
        details = self._describe_run(fmt)
        return build_check(f"{fmt.name} closed loop", files, metrics, error, **details)

    def _check_graph(
        self, fmt: Format, graph: str, engines: dict[str, Engine], results: LoopResults
    ) -> Check:
        """Check one int8 graph in isolation, so that the other graphs cannot dilute its error."""
        metrics = results.errors[graph].get_metrics()
        if not _has_readable_weights(fmt):
            metrics += measure_channels(results.channels[graph])
            # The buckets share one embedding, and the smallest multi-token one reads it fastest.
            bucket = next(b for b in fmt.get_buckets(self.contract).values() if b.block > 1)
            if graph == bucket.name:
                _, one_step = next(iter(self.references))
                metrics += measure_embedding(self.contract, bucket, engines[graph], one_step)
        files = fmt.list_graph_files(self.contract, graph)
        return build_check(f"{fmt.name} {graph}", files, metrics, **self._describe_run(fmt))

    def _describe_run(self, fmt: Format) -> dict[str, str]:
        version = importlib.metadata.version
        runtime = f"{fmt.title}, from {fmt.packages[0]} {version(fmt.packages[0])}"
        note = ""
        if fmt.is_core_ml and not HAS_APPLE_RUNTIME:
            runtime = f"coremltools {version('coremltools')} value inference, not Apple's runtime"
            note = _NO_APPLE_RUNTIME
        elif not has_native_engine(fmt):
            runtime = f"Core ML, from coremltools {version('coremltools')}"
            note = _NO_DELEGATE
        return {"reference": self.references.label, "runtime": runtime, "note": note}


def _check_anira(contract: Contract) -> Check:
    """Never fails: an export that anira's caller cannot run still works in other hosts."""
    name = "drop-in for anira"
    if model := contract.anira_model:
        return Check(name, [], "passed", note=f"anira's own caller can run this as its {model}")
    note = (
        "not a drop-in for anira's own caller, which would give no text or a wrong one: it "
        "hard-codes the dimensions of tiny and small in English and German, and a lookahead of 16"
    )
    return Check(name, [], "not run", note=note)


def _has_readable_weights(fmt: Format) -> bool:
    """Whether the weights can be read back. A delegate packs them in a private layout."""
    return fmt.pattern.endswith(".onnx")


def _find_type_mismatch(specs: Sequence[TensorSpec], expected: Sequence[TensorSpec]) -> str:
    for actual, spec in zip(specs, expected, strict=True):
        if actual != spec:
            types = [f"{s.dtype} {list(s.shape)}" for s in (actual, spec)]
            return f"{actual.name} is {types[0]}, expected {types[1]}"
    return ""
