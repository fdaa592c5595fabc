"""Quantizing the steps' linear layers, which are named STEP.MODULE in every format."""

import copy
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
import torch.ao.quantization.fx._decomposed  # defines the quantized_decomposed operators
from torch import Tensor, nn
from torch.nn import functional

from ...catalog.validation_report import Metric
from ...runtime.engine import Precision, Tensors, TensorSpec
from ...runtime.streaming.contract import DECODER, ENCODER, Contract, get_component
from ...surgery.quantization import (
    INT8_MAX,
    QuantizationConfig,
    compute_equalization_scales,
    compute_quantization_error,
)
from ...upstream.streaming_source import StreamingSource
from ...validate.pytorch_reference import PyTorchReference
from ...validate.streaming.closed_loop import ClosedLoop
from ...validate.streaming.references import CheckSegment, build_tuning_references
from ..mixed_precision import Quantizer
from .layers import Linear, make_parameter

# The filter bank is small. The frames that reach the convolutions vary widely in energy.
DEFAULT_PRECISIONS: dict[str, Precision] = {
    f"{ENCODER}.frontend.filters": "float",
    f"{ENCODER}.frontend.conv1.product": "int8-rows",
    f"{ENCODER}.frontend.conv2.product": "int8-rows",
}
LM_HEAD = f"{DECODER}.head"
EMBEDDING = f"{DECODER}.embedding"
# The trained frontend's channels differ 17-fold, and a norm's output has arbitrary learned scales.
_EQUALIZED = ("product", "qkv", "fc1", "cross_query", "head")
STEP_CONFIG = QuantizationConfig(DEFAULT_PRECISIONS, EMBEDDING, _EQUALIZED)
_ACTIVATION_RANGE = (-128, 127)
_MIN_SCALE = 2**-12


def _select_equalization(
    name: str, linear: Linear, config: QuantizationConfig
) -> np.ndarray | None:
    follows_gelu = name.startswith(ENCODER) and name.endswith("fc2")
    return config.select_equalization(name, linear.weight.numpy().T, follows_gelu=follows_gelu)


def find_linears(steps: Mapping[str, nn.Module]) -> dict[str, Linear]:
    return {
        f"{component}.{name}": module
        for component, step in steps.items()
        for name, module in step.named_modules()
        if isinstance(module, Linear)
    }


def replace_linears(
    steps: Mapping[str, nn.Module],
    config: QuantizationConfig,
    factory: Callable[[str, Linear, QuantizationConfig], nn.Module],
) -> dict[str, nn.Module]:
    """Return copies of `steps` with `factory` applied to each linear layer that is not float."""
    # The copies share the float tensors, which they only read.
    shared = {id(tensor): tensor for step in steps.values() for tensor in step.parameters()}
    copies = copy.deepcopy(dict(steps), shared)
    for name, linear in find_linears(steps).items():
        if config.get_precision(name) != "float":
            component, _, path = name.partition(".")
            copies[component].set_submodule(path, factory(name, linear, config))
    return copies


def _quantize_per_channel(weight: Tensor) -> tuple[nn.Parameter, nn.Parameter]:
    """Use the full int8 range: XNNPACK widens before accumulating, so it cannot saturate."""
    scale = (weight.abs().amax(dim=1) / INT8_MAX).clamp(min=1e-20)
    return make_parameter((weight / scale[:, None]).round().to(torch.int8)), make_parameter(scale)


class Int8Linear(nn.Module):
    """A linear layer with per-channel int8 weights and dynamic per-token activation scales."""

    def __init__(self, name: str, source: Linear, config: QuantizationConfig) -> None:
        super().__init__()
        scales = _select_equalization(name, source, config)
        self.channels = None if scales is None else make_parameter(torch.from_numpy(scales))
        weight = source.weight if self.channels is None else source.weight / self.channels
        self.weight, self.scale = _quantize_per_channel(weight)
        self.zero = make_parameter(torch.zeros(len(self.scale), dtype=torch.int64))
        self.bias = source.bias

    def forward(self, x: Tensor) -> Tensor:
        ops = torch.ops.quantized_decomposed
        x = x if self.channels is None else x * self.channels
        qparams = ops.choose_qparams.tensor(x, *_ACTIVATION_RANGE, _MIN_SCALE, torch.int8)
        x = ops.quantize_per_tensor.tensor(x, *qparams, *_ACTIVATION_RANGE, torch.int8)
        x = ops.dequantize_per_tensor.tensor(x, *qparams, *_ACTIVATION_RANGE, torch.int8)
        weight = ops.dequantize_per_channel(
            self.weight, self.scale, self.zero, 0, -INT8_MAX, INT8_MAX, torch.int8
        )
        return functional.linear(x, weight, self.bias)


class Int8Embedding(nn.Module):
    def __init__(self, weight: Tensor) -> None:
        super().__init__()
        equalization = compute_equalization_scales(weight.numpy().T)
        self.channels = make_parameter(torch.from_numpy(equalization))
        self.weight, scale = _quantize_per_channel(weight / self.channels)
        self.scale = make_parameter(scale[:, None])

    def forward(self, tokens: Tensor) -> Tensor:
        rows = functional.embedding(tokens, self.weight).float()
        return rows * functional.embedding(tokens, self.scale) * self.channels


def quantize_steps(
    steps: Mapping[str, nn.Module], config: QuantizationConfig
) -> dict[str, nn.Module]:
    steps = replace_linears(steps, config, Int8Linear)
    if config.get_precision(EMBEDDING) != "float":
        steps[DECODER].embedding = Int8Embedding(steps[DECODER].get_parameter("embedding.weight"))
    return steps


@dataclass
class StepEngine:
    """A step run by PyTorch, without being lowered."""

    step: nn.Module
    inputs: list[TensorSpec]
    outputs: list[TensorSpec]

    def run(self, feed: Tensors) -> dict[str, np.ndarray]:
        results = self.step(*(torch.tensor(feed[spec.name]) for spec in self.inputs))
        return {spec.name: x.numpy() for spec, x in zip(self.outputs, results, strict=True)}


class _FakeQuantizedLinear(nn.Module):
    """Simulates ONNX Runtime's quantization, which is slightly coarser than XNNPACK's."""

    def __init__(self, name: str, source: Linear, config: QuantizationConfig) -> None:
        super().__init__()
        self.source = source
        equalization = _select_equalization(name, source, config)
        self.multiply = config.simulate(name, source.weight.numpy().T, equalization)
        # Set to a list to have each call's quantization error appended.
        self.errors: list[float] | None = None

    def forward(self, x: Tensor) -> Tensor:
        result = self.multiply(x.numpy())
        if self.errors is not None:
            expected = (x @ self.source.weight.T).numpy()
            self.errors.append(compute_quantization_error(result, expected))
        return torch.from_numpy(result) + (0 if self.source.bias is None else self.source.bias)


@dataclass
class StepQuantizer(Quantizer):
    source: StreamingSource
    contract: Contract
    steps: Mapping[str, nn.Module]
    default_config = STEP_CONFIG

    def list_weights(self) -> list[str]:
        return [*find_linears(self.steps), EMBEDDING]

    def measure_sensitivity(self) -> dict[str, float]:
        errors: dict[str, list[float]] = {}

        def build_recorder(name: str, linear: Linear, config: QuantizationConfig) -> nn.Module:
            module = _FakeQuantizedLinear(name, linear, config)
            module.errors = errors.setdefault(name, [])
            return module

        self._run_closed_loop(replace_linears(self.steps, STEP_CONFIG, build_recorder))
        return {name: float(np.mean(values)) for name, values in errors.items()}

    def evaluate(self, config: QuantizationConfig) -> list[Metric]:
        return self._run_closed_loop(replace_linears(self.steps, config, _FakeQuantizedLinear))

    @cached_property
    def _references(self) -> list[tuple[CheckSegment, PyTorchReference]]:
        return build_tuning_references(self.source)

    def _run_closed_loop(self, steps: dict[str, nn.Module]) -> list[Metric]:
        engines = {
            graph: StepEngine(steps[get_component(graph)], *signature)
            for graph, signature in self.contract.get_signatures(largest_only=True).items()
        }
        buckets, vocab_size = self.contract.get_buckets(largest_only=True), len(self.source.pieces)
        loop = ClosedLoop(self.contract, buckets, engines, vocab_size, exact=False, sparse=True)
        for segment, reference in self._references:
            loop.run(reference, segment.label, segment.condition)
        return [m for errors in loop.results.errors.values() for m in errors.get_metrics()]
