"""Building the five streaming graphs of Moonshine's SDK."""

import contextlib
import logging
from dataclasses import asdict, replace
from functools import cached_property, partial
from pathlib import Path

import onnx_ir as ir

from ...catalog.schema import Record
from ...catalog.validation_report import Metric
from ...graph.onnx_file import serialize_model
from ...graph.ort_file import save_ort
from ...runtime.audio.samples import SAMPLE_RATE
from ...runtime.decoding import AlignmentHeads
from ...runtime.engine import Engine, HookedEngine, Tensors, describe_signature
from ...runtime.files import CONFIG_FILE, TOKENIZER_FILE, write_json
from ...runtime.onnx_engine import OnnxEngine
from ...runtime.streaming.contract import FRAME_SECONDS
from ...runtime.streaming.sdk_contract import (
    DECODER,
    ENCODER,
    FRONTEND,
    SDK_CONFIG_FILE,
    SDK_GRAPH_FILES,
    SDK_GRAPHS,
)
from ...runtime.streaming.sdk_model import SdkModel
from ...runtime.text.tokens import Tokens, parse_token_rate
from ...surgery.matmuls import find_matmuls
from ...surgery.passes.fuse import FuseMatMuls
from ...surgery.passes.quantize import QuantizeMatMuls
from ...surgery.passes.splice import ExposeCrossAttention
from ...surgery.passes.weight_layout import ConvertToUint8, TileWeightsForBlocks
from ...surgery.quantization import PrecisionMap, QuantizationConfig
from ...surgery.sensitivity import measure_sensitivity
from ...upstream.streaming_source import StreamingSource
from ...upstream.tokenizer import build_tokenizer_bin
from ...validate.pytorch_reference import PyTorchReference
from ...validate.streaming.references import CheckSegment, build_tuning_references
from ...validate.streaming.sdk_check import SdkValidator, run_sdk_loop
from ..alignment_heads import ensure_sdk_alignment, to_alignment_heads
from ..graphs.layers import UNTIED_EMBEDDING
from ..graphs.sdk_map import SDK_MAP_CHANGE, add_sdk_map
from ..graphs.sdk_streaming import build_sdk_graphs
from ..job import Build
from ..mixed_precision import Quantizer

log = logging.getLogger(__name__)

_CHANGES = (
    "The model was rebuilt as the five graphs of Moonshine's SDK, with fused operators.",
    "The weights were equalized per channel and quantized to 8 bits.",
    SDK_MAP_CHANGE,
)
_FILTER_BANK = "encoder.embedder.linear"
# The trained frontend's channels differ 17-fold.
_EQUALIZED = ("encoder.embedder.conv1", "encoder.embedder.conv2")
# These graphs run on few rows, so their time is dominated by reading weights.
_TILED = (FRONTEND, DECODER)


class SdkBuild(Build):
    def __init__(self, validator: SdkValidator) -> None:
        self.validator = validator
        self.source = validator.references.source
        self.quantizer = self.graphs = SdkGraphs(self.source)

    def prepare(self, directory: Path, record: Record, previous: Path | None) -> Record:
        log.info("Building %s", record.directory_name)
        (directory / TOKENIZER_FILE).write_bytes(build_tokenizer_bin(self.source.pieces))
        config = self.graphs.sdk_config
        # The SDK has the states' shapes built in. Other callers of these graphs read them here.
        shapes = {spec.name: spec.shape for spec in config.get_state_specs()}
        write_json(directory / SDK_CONFIG_FILE, asdict(config) | {"frontend_state_shapes": shapes})
        precisions = self.graphs.configure(record.choices.precisions).precisions
        return record.with_choices(precisions=precisions)

    def write_models(self, directory: Path, record: Record) -> Record:
        models = self.graphs.quantize(self.graphs.configure(record.choices.precisions))
        if not record.stand_in:
            record = ensure_sdk_alignment(record, _InMemorySdkModel(models, self.source))
        heads = to_alignment_heads(record.choices.client_alignment)
        add_sdk_map(models[DECODER], heads, FRAME_SECONDS)
        for graph, model in models.items():
            save_ort(model, directory / SDK_GRAPH_FILES[graph])
        return record

    def describe(self, directory: Path, record: Record) -> Record:
        variant, signatures = self.source.variant, self.graphs.sdk_config.get_signatures()
        config = {
            "format_version": 1,
            "kind": "streaming",
            "client": record.options.client,
            "variant": variant.name,
            "language": variant.language,
            "stand_in": record.stand_in,
            **self.graphs.sdk_config.get_dimensions(),
            "sample_rate": SAMPLE_RATE,
            "frames_per_second": round(1 / FRAME_SECONDS),
            "tokens_per_second": variant.tokens_per_second,
            "graphs": {SDK_GRAPH_FILES[g]: describe_signature(signatures[g]) for g in SDK_GRAPHS},
        }
        write_json(directory / CONFIG_FILE, config | record.choices.get_alignments())
        return replace(record, changes=_CHANGES)


class SdkGraphs(Quantizer):
    def __init__(self, source: StreamingSource) -> None:
        self.source = source
        self.sdk_config = source.build_sdk_config()
        self.float_graphs = build_sdk_graphs(source)
        for graph in (ENCODER, DECODER):
            FuseMatMuls()(self.float_graphs[graph])
        matmuls = (name for model in self.float_graphs.values() for name in find_matmuls(model))
        # A per-tensor scale would span hundreds of frames, or a draft's widely varying activations.
        per_token = (name for name in matmuls if name.startswith("encoder.") or "fc2" in name)
        precisions: PrecisionMap = dict.fromkeys(per_token, "int8-rows")
        precisions[_FILTER_BANK] = "float"
        # Use the full 8-bit weight range, as upstream's graphs do, to match their accuracy.
        self.default_config = QuantizationConfig(precisions, UNTIED_EMBEDDING, _EQUALIZED, False)

    def quantize(self, config: QuantizationConfig) -> dict[str, ir.Model]:
        """Return quantized copies. The decoder has attention outputs, before `add_sdk_map`."""
        models = {graph: model.clone() for graph, model in self.float_graphs.items()}
        for graph, model in models.items():
            QuantizeMatMuls(config)(model)
            if graph in _TILED:
                TileWeightsForBlocks()(model)
            ConvertToUint8()(model)
        ExposeCrossAttention()(models[DECODER])
        return models

    def list_weights(self) -> list[str]:
        return [name for model in self.float_graphs.values() for name in model.graph.initializers]

    def measure_sensitivity(self) -> dict[str, float]:
        """Measure each graph on the feed with the largest first input."""
        feeds: dict[str, list[Tensors]] = {graph: [] for graph in self.float_graphs}

        def keep_largest_feed(graph: str, name: str, feed: Tensors, _: Tensors) -> None:
            # Break ties by standard deviation, since a frontend feed may be all silence.
            feeds[graph] = [max([*feeds[graph], feed], key=lambda f: (f[name].size, f[name].std()))]

        engines: dict[str, Engine] = {
            graph: HookedEngine(engine, partial(keep_largest_feed, graph, engine.inputs[0].name))
            for graph, engine in _load_engines(self.float_graphs).items()
        }
        self._run_closed_loop(engines)
        errors: dict[str, float] = {}
        for graph, model in self.float_graphs.items():
            if find_matmuls(model):
                errors |= measure_sensitivity(model, self.default_config, feeds[graph][0])
        return errors

    def evaluate(self, config: QuantizationConfig) -> list[Metric]:
        return self._run_closed_loop(_load_engines(_add_default_map(self.quantize(config))))

    def _run_closed_loop(self, engines: dict[str, Engine]) -> list[Metric]:
        vocab_size = len(self.source.pieces)
        results = run_sdk_loop(self.sdk_config, engines.__getitem__, self._references, vocab_size)
        return results.get_metrics()

    @cached_property
    def _references(self) -> list[tuple[CheckSegment, PyTorchReference]]:
        return build_tuning_references(self.source)


class _InMemorySdkModel(SdkModel):
    """An SdkModel over graphs that have not been saved yet."""

    def __init__(self, models: dict[str, ir.Model], source: StreamingSource) -> None:
        self.tokens = Tokens(source.label, source.pieces)
        self.language = source.variant.language
        self.token_rate = parse_token_rate(source.variant.tokens_per_second, self.language)
        self.alignment_heads = AlignmentHeads()
        self.sdk_config = source.build_sdk_config()
        self._graphs = _load_engines(_add_default_map(models))
        self._run_lock = contextlib.nullcontext()

    def get_engine(self, graph: str) -> Engine:
        return self._graphs[graph]


def _add_default_map(models: dict[str, ir.Model]) -> dict[str, ir.Model]:
    """SdkStream reads each layer's attention under the names that `add_sdk_map` assigns."""
    return models | {DECODER: add_sdk_map(models[DECODER].clone(), AlignmentHeads(), FRAME_SECONDS)}


def _load_engines(models: dict[str, ir.Model]) -> dict[str, Engine]:
    return {
        graph: OnnxEngine(serialize_model(model), optimize=False, dynamic_shapes=True)
        for graph, model in models.items()
    }
