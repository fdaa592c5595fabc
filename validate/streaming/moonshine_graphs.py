"""Exporting, running and comparing against Moonshine's five upstream streaming graphs."""

import glob
import importlib
import importlib.util
import logging
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from ...catalog.schema import BuildOptions
from ...catalog.validation_report import Check, Metric, build_check
from ...graph.ort_file import save_optimized
from ...runtime.engine import Tensors
from ...runtime.errors import MoonshineError
from ...runtime.files import read_json, write_json
from ...runtime.native_output import suppress_native_output
from ...runtime.onnx_engine import OnnxEngine
from ...runtime.streaming.contract import FRAME_SECONDS, STEP_FRAMES, compute_max_decode_steps
from ...runtime.streaming.formats import find_formats
from ...runtime.streaming.model import StreamingModel, encode_segment, open_runnable_model
from ...runtime.streaming.sdk_contract import (
    FRONTEND,
    SDK_CONFIG_FILE,
    SDK_GRAPH_FILES,
    SDK_GRAPHS,
    SdkConfig,
)
from ...runtime.streaming.sdk_model import SdkStream
from ...runtime.text.tokens import BOS_ID
from ...upstream.moonshine_graphs import UPSTREAM_DIRECTORY, copy_published_graphs
from ...upstream.streaming_source import StreamingSource
from ..metrics import RelativeError, center_logits, compute_max_error
from .closed_loop import FLOAT_TOLERANCE
from .references import References

log = logging.getLogger(__name__)
# The published graphs use another int8 recipe, so this threshold only detects a different model.
_INT8_THRESHOLD = 0.3
Pairs = list[tuple[np.ndarray, np.ndarray]]


def export_five_graphs(source: StreamingSource, destination: Path) -> None:
    """Export the float graphs with moonshine-voice, as an independent reference."""
    if not importlib.util.find_spec("moonshine_voice"):
        raise MoonshineError(
            "Exporting Moonshine's own graphs needs moonshine-voice, from the `peers` extra. "
            "Run `make setup`, or `pip install '.[peers]'` in the project directory."
        )
    with tempfile.TemporaryDirectory() as checkpoint, suppress_native_output():
        state = {name: tensor.clone() for name, tensor in source.model.state_dict().items()}
        source.model.save_pretrained(checkpoint, state_dict=state)
        # Its exporter takes the sliding window sizes literally, unlike transformers.
        config = read_json(Path(checkpoint, "config.json"))
        config["encoder_config"]["sliding_windows"] = source.windows
        write_json(Path(checkpoint, "config.json"), config)
        exporter = importlib.import_module("moonshine_voice.lora.export")
        exporter.export_checkpoint(checkpoint, destination)


def quantize_as_published(float_directory: Path, destination: Path) -> None:
    """Apply Moonshine's quantization recipe, which is weight-only for the frontend."""
    destination.mkdir()
    shutil.copyfile(float_directory / SDK_CONFIG_FILE, destination / SDK_CONFIG_FILE)
    for graph, name in SDK_GRAPH_FILES.items():
        mode = "weights" if graph == FRONTEND else "activations"
        recipe = ["--method", f"integer_{mode}", "--per-channel", "--ir-version", "10"]
        program = [sys.executable, "-P", "-m", "onnx_shrink_ray.shrink"]
        pattern = glob.escape(str(float_directory / f"{graph}.onnx"))
        process = subprocess.run([*program, *recipe, pattern], capture_output=True, text=True)
        if process.returncode:
            raise MoonshineError(
                f"onnx-shrink-ray failed ({process.stderr.strip()[-200:]}). Run `make setup`."
            )
        save_optimized(float_directory / f"{graph}_quantized_{mode}.onnx", destination / name)


class UpstreamGraphs:
    """The graphs in `directory`: published (.ort, frontend maybe split) or exported (.onnx)."""

    def __init__(self, directory: Path, threads: int = 0, like_sdk: bool = False) -> None:
        self.config = SdkConfig.read(directory / SDK_CONFIG_FILE)
        self.is_published = not (directory / "encoder.onnx").exists()
        names = {name: f"{name}.{'ort' if self.is_published else 'onnx'}" for name in SDK_GRAPHS}
        weights = {}
        if (weights_file := directory / "frontend.weights.ort").exists():
            names[FRONTEND] = "frontend.model.ort"
            weights = OnnxEngine(weights_file, threads).run({})
        self.engines = {
            graph: _TimedEngine(OnnxEngine(directory / file, threads, like_sdk=like_sdk), weights)
            for graph, file in names.items()
        }

    def new_stream(self) -> SdkStream:
        return SdkStream(self.config, self.engines.__getitem__)


class _TimedEngine:
    """An engine that adds `weights` to each feed, and accumulates its run time in `seconds`."""

    def __init__(self, engine: OnnxEngine, weights: Tensors) -> None:
        self.inputs = engine.inputs
        # Python would copy the inputs that Moonshine's decoder passes through. The SDK does not.
        input_names = {spec.name for spec in engine.inputs}
        self.outputs = [spec for spec in engine.outputs if spec.name not in input_names]
        self.seconds = 0.0
        self._engine = engine
        self._weights = weights

    def run(self, feed: Tensors) -> dict[str, np.ndarray]:
        names = [spec.name for spec in self.outputs]
        start_time = time.perf_counter()
        results = self._engine.fetch(names, {**feed, **self._weights})
        self.seconds += time.perf_counter() - start_time
        return dict(zip(names, results, strict=True))


def check_upstream(references: References, options: BuildOptions, directory: Path) -> list[Check]:
    """Check the upstream graphs in the export, or else download or export temporary ones."""
    log.info("Checking Moonshine's own graphs")
    source = references.source
    contract = source.build_contract(options.contract or "anira")
    model = open_runnable_model(directory, find_formats(directory, contract))
    files = [UPSTREAM_DIRECTORY] if (directory / UPSTREAM_DIRECTORY).is_dir() else []
    with tempfile.TemporaryDirectory() as temp_directory:
        path = directory / UPSTREAM_DIRECTORY if files else Path(temp_directory)
        if not files and source.provenance.repo == source.variant.source.repo:
            copy_published_graphs(source.variant, path)
        elif not files:
            export_five_graphs(source, path)
        graphs = UpstreamGraphs(path)
        upstream_pairs, export_pairs = _compute_logits(references, graphs, model)
    origin = "Moonshine's published graphs" if graphs.is_published else "moonshine-voice's export"
    label = f"{origin} against transformers"
    checks = [_check_logits("upstream graphs", files, upstream_pairs, graphs.is_published, label)]
    if model:
        files = model.format.list_files(contract)
        is_quantized = graphs.is_published or options.int8
        checks.append(_check_logits("against upstream", files, export_pairs, is_quantized, origin))
    return checks


def _compute_logits(
    references: References, graphs: UpstreamGraphs, model: StreamingModel | None
) -> tuple[Pairs, Pairs]:
    """Return the logit pairs (`graphs`, PyTorch) and (`model`, `graphs`)."""
    upstream_pairs, export_pairs = [], []
    for _, reference in references:
        max_steps = compute_max_decode_steps(STEP_FRAMES * reference.steps * FRAME_SECONDS)
        tokens = [BOS_ID, *reference.decode_greedy(max_steps, len(references.source.pieces))]
        stream = encode_segment(graphs.new_stream(), reference.samples)
        logits = center_logits(stream.score(tokens, 0)[0])
        upstream_pairs.append((logits, center_logits(reference.score(tokens).logits)))
        if model:
            stream = encode_segment(model.new_stream(), reference.samples)
            rows = [stream.score([token], position)[0][0] for position, token in enumerate(tokens)]
            export_pairs.append((center_logits(np.stack(rows)), logits))
    return upstream_pairs, export_pairs


def _check_logits(
    name: str, files: list[str], pairs: Pairs, is_quantized: bool, label: str
) -> Check:
    if is_quantized:
        error = Metric("logits error", float(RelativeError(pairs)), _INT8_THRESHOLD)
    else:
        max_error = max(compute_max_error(*pair) for pair in pairs)
        error = Metric("logits deviation", max_error, FLOAT_TOLERANCE)
    differing = np.concatenate([a.argmax(axis=1) != b.argmax(axis=1) for a, b in pairs])
    metrics = [error, Metric("tokens differing", float(differing.mean()))]
    return build_check(name, files, metrics, reference=label, runtime="ONNX Runtime")
