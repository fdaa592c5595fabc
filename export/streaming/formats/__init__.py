"""The inputs of a format's exporter, and the exporter lookup."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import nn

from ....runtime.engine import TensorSpec
from ....runtime.streaming.contract import Contract, get_component
from ....runtime.streaming.formats import Format
from ....surgery.quantization import QuantizationConfig


@dataclass(frozen=True)
class Graph:
    name: str
    module: nn.Module
    inputs: list[TensorSpec]
    outputs: list[TensorSpec]

    def build_example_inputs(self) -> tuple[torch.Tensor, ...]:
        return tuple(torch.ones(s.shape, dtype=getattr(torch, s.dtype)) for s in self.inputs)

    def export_program(self) -> torch.export.ExportedProgram:
        return torch.export.export(self.module, self.build_example_inputs())


@dataclass(frozen=True)
class Lowering:
    """One format to write into `directory`. `steps` holds the encoder and decoder modules."""

    directory: Path
    format: Format
    contract: Contract
    steps: Mapping[str, nn.Module]
    # None for a float export.
    quantization: QuantizationConfig | None = None

    def list_graphs(self) -> list[Graph]:
        """Return the encoder, then one decoder per bucket."""
        return [
            Graph(name, self.steps[get_component(name)], *specs)
            for name, specs in self.format.get_signatures(self.contract).items()
        ]

    def get_path(self, graph: str) -> Path:
        path = self.directory / self.format.get_path(graph)
        path.parent.mkdir(exist_ok=True)
        return path


def get_exporter(export_format: Format) -> Callable[[Lowering], None]:
    """Import the exporter lazily, since its libraries are optional."""
    match export_format.name:
        case "onnx":
            from .to_onnx import write_onnx as write
        case "xnnpack":
            from .to_executorch import write_xnnpack as write
        case "coreml-pte":
            from .to_coreml import write_coreml_pte as write
        case "mlpackage":
            from .to_coreml import write_mlpackage as write
        case _:
            raise AssertionError(f"{export_format.name} has no exporter")
    return write
