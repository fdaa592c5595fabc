"""Lowering to ONNX."""

import onnx_ir as ir
import torch
from onnx_ir.passes.common import ClearMetadataAndDocStringPass

from ....graph.onnx_file import save_with_shared_weights, serialize_model
from ....runtime.engine import Precision
from ....runtime.streaming.contract import get_component
from ....runtime.streaming.formats import SHARED_WEIGHTS_FILE
from ....surgery.matmuls import find_matmuls
from ....surgery.passes.quantize import QuantizeMatMuls
from ....surgery.passes.weights_first import PutWeightsFirst
from ....surgery.quantization import QuantizationConfig
from ..quantization import EMBEDDING, LM_HEAD
from . import Graph, Lowering

_OPSET = 18
_IR_VERSION = 8
_EMBEDDING = "embedding.weight"


def write_onnx(lowering: Lowering) -> None:
    encoder, *decoders = lowering.list_graphs()
    lowering.get_path(encoder.name).write_bytes(serialize_model(_lower_graph(encoder, lowering)))
    # One at a time, since each holds a copy of the weights.
    models = ((lowering.get_path(graph.name), _lower_graph(graph, lowering)) for graph in decoders)
    if lowering.contract.is_fast:
        save_with_shared_weights(models, lowering.directory / SHARED_WEIGHTS_FILE)
    else:
        for path, model in models:
            path.write_bytes(serialize_model(model))


def _lower_graph(graph: Graph, lowering: Lowering) -> ir.Model:
    exported = torch.onnx.export(
        graph.export_program(),
        input_names=[spec.name for spec in graph.inputs],
        output_names=[spec.name for spec in graph.outputs],
        opset_version=_OPSET,
        verbose=False,
    )
    assert exported is not None
    model = exported.model
    # The metadata holds stack traces, and with them local paths.
    ClearMetadataAndDocStringPass()(model)
    outputs = (value for node in model.graph for value in node.outputs)
    for value in (*model.graph.inputs, *model.graph.initializers.values(), *outputs):
        value.metadata_props.clear()
    model.ir_version = _IR_VERSION
    model.producer_name = "moonshine-export"
    model.producer_version = None
    if lowering.quantization is not None:
        _quantize_model(model, get_component(graph.name), lowering.quantization)
    elif lowering.contract.is_fast:
        PutWeightsFirst()(model)
    return model


def _quantize_model(model: ir.Model, component: str, config: QuantizationConfig) -> None:
    """Weight initializers are named after their modules, and a tied lm_head after the embedding."""
    precisions: dict[str, Precision] = {_EMBEDDING: config.get_precision(EMBEDDING)}
    for name in find_matmuls(model):
        module = LM_HEAD if name == _EMBEDDING else f"{component}.{name.removesuffix('.weight')}"
        # The only matmul without a ".weight" is the small rotate-half matrix.
        precisions[name] = config.get_precision(module) if name.endswith(".weight") else "float"
    frontend = tuple(name for name in precisions if name.startswith("frontend."))
    QuantizeMatMuls(QuantizationConfig(precisions, _EMBEDDING, frontend))(model)
