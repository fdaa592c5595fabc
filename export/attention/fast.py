"""The fast profile: graphs rebuilt from the float weights, fused and quantized by our passes."""

from dataclasses import replace
from functools import cached_property
from itertools import product

import numpy as np
import onnx_ir as ir

from ...catalog.validation_report import Metric
from ...graph.onnx_file import serialize_model
from ...runtime.attention.graph_pair import GraphPair
from ...runtime.errors import MoonshineError
from ...runtime.targets import DecoderForm, DecoderSpec
from ...surgery.passes.fuse import FuseMatMuls
from ...surgery.passes.quantize import QuantizeMatMuls, QuantizePerToken
from ...surgery.passes.weight_layout import PadWeights, TileWeights
from ...surgery.quantization import PrecisionMap, QuantizationConfig
from ...surgery.sensitivity import measure_sensitivity
from ...upstream.weights import ModelDimensions
from ...validate.attention.reference import BundleReference
from ...validate.clips import load_tuning_audio
from ...validate.thresholds import tighten_thresholds
from ..graphs.decoder import UNBATCHED_BRANCHES, build_decoder
from ..graphs.encoder import FRONTEND_PRECISIONS, build_encoder
from ..graphs.layers import UNTIED_EMBEDDING
from ..mixed_precision import Quantizer

_CROSS_KV_PROJECTIONS = ("k_proj", "k_proj.transposed", "v_proj")


class FastGraphs(Quantizer):
    default_config = QuantizationConfig(FRONTEND_PRECISIONS, UNTIED_EMBEDDING)

    def __init__(self, reference: BundleReference) -> None:
        if reference.model is None:
            raise MoonshineError(
                f"The fast profile needs the float weights: {reference.pytorch_error}. "
                "Pass PyTorch weights with --weights, or use the exact profile."
            )
        self.reference = reference
        self.dimensions = ModelDimensions.from_config(reference.model.config)
        self.weights = {name: value.numpy() for name, value in reference.model.state_dict().items()}

    def build_encoder(self, config: QuantizationConfig) -> ir.Model:
        return self._quantize(self._build_float(), config)

    def build_decoder(self, spec: DecoderSpec, config: QuantizationConfig) -> ir.Model:
        decoder = self._quantize(self._build_float(spec.form), config)
        (TileWeights() if spec.is_tiled else PadWeights())(decoder)
        if spec.form == "batching":
            QuantizePerToken(UNBATCHED_BRANCHES)(decoder)
        return decoder

    def _build_float(self, form: DecoderForm | None = None) -> ir.Model:
        """Return the float decoder of `form`, or the encoder if `form` is None."""
        arguments = (self.dimensions, self.weights)
        model = build_decoder(*arguments, form) if form else build_encoder(*arguments)
        return FuseMatMuls()(model).model

    def _quantize(self, model: ir.Model, config: QuantizationConfig) -> ir.Model:
        # A cached decoder computes all layers' cross-attention keys and values in one fused matmul.
        # The other forms leave them unfused, and use that matmul's precision for each.
        num_layers = self.dimensions.num_layers
        fused = config.get_precision(f"decoder.layers.0.encoder_attn.k_proj+{2 * num_layers - 1}")
        unfused: PrecisionMap = {
            f"decoder.layers.{layer}.encoder_attn.{projection}": fused
            for layer, projection in product(range(num_layers), _CROSS_KV_PROJECTIONS)
        }
        return QuantizeMatMuls(replace(config, precisions=config.precisions | unfused))(model).model

    def list_weights(self) -> list[str]:
        return [name for model in self._float_graphs for name in model.graph.initializers]

    def measure_sensitivity(self) -> dict[str, float]:
        """Return each matmul's maximum quantization error over all audio conditions."""
        errors: dict[str, float] = {}
        for model, (trace, *_) in product(self._float_graphs, self._tuning.pytorch.values()):
            feed = {"input_values": trace.samples[None], "input_ids": np.array([trace.tokens])}
            feed["encoder_hidden_states"] = trace.hidden
            for name, error in measure_sensitivity(model, self.default_config, feed).items():
                errors[name] = max(error, errors.get(name, 0))
        return errors

    def evaluate(self, config: QuantizationConfig) -> list[Metric]:
        encoder, decoder = (self._quantize(model.clone(), config) for model in self._float_graphs)
        pair = GraphPair(serialize_model(encoder), serialize_model(decoder), optimize=False)
        encoder_metrics, decoder_metrics = self._tuning.measure_errors(pair)
        return tighten_thresholds(encoder_metrics + decoder_metrics, self._tuning.source_metrics)

    @cached_property
    def _float_graphs(self) -> tuple[ir.Model, ir.Model]:
        """Cached only by a mixed-precision search, since each holds a copy of the weights."""
        return self._build_float(), self._build_float("cached")

    @cached_property
    def _tuning(self) -> BundleReference:
        return self.reference.copy_with_audio(
            load_tuning_audio(self.reference.source.variant.language)
        )
