"""Measure the quantization sensitivity of each matmul in a float graph."""

import onnx_ir as ir

from ..graph.dataflow import get_input
from ..graph.onnx_file import serialize_model
from ..runtime.attention.layout import BRANCH_INPUT
from ..runtime.engine import Tensors
from ..runtime.onnx_engine import OnnxEngine
from .matmuls import find_matmuls
from .passes.inline_branch import InlineBranch
from .passes.quantize import select_matmul_equalization
from .quantization import QuantizationConfig, compute_quantization_error


def measure_sensitivity(
    model: ir.Model, config: QuantizationConfig, feed: Tensors
) -> dict[str, float]:
    """Return the quantization error of each matmul on `feed`, with only that matmul quantized.

    A merged decoder is measured on its prefill branch, which contains every matmul.
    """
    prefill = InlineBranch(BRANCH_INPUT, False)(model.clone()).model
    matmuls = {name: uses[0] for name, uses in find_matmuls(prefill).items()}
    inputs = {name: get_input(matmul.node, 0) for name, matmul in matmuls.items()}
    unused_inputs = [value for value in prefill.graph.inputs if not value.uses()]
    for value in unused_inputs:
        prefill.graph.inputs.remove(value)
    prefill.graph.outputs.clear()
    prefill.graph.outputs.extend(dict.fromkeys(inputs.values()))
    activations = OnnxEngine(serialize_model(prefill), optimize=False).run(feed)
    prefill.graph.outputs.clear()

    errors = {}
    for name, matmul in matmuls.items():
        if config.get_precision(name) != "float":
            x = activations[inputs[name].name or ""]
            equalization = select_matmul_equalization([matmul], config)
            actual = config.simulate(name, matmul.weight, equalization)(x)
            errors[name] = compute_quantization_error(actual, x @ matmul.weight)
    return errors
