"""Whether older and reduced runtimes can load a graph.

runtimes.json lists what releases 1.23.2 and 1.28 lack relative to 1.32, from their operator schemas
and kernel registries. It also lists the kernels of Moonshine's Android, iOS and WASM build, with
the opset that last changed each. For ExecuTorch 1.3.1 it lists the XNNPACK delegate's node types,
and the operators that its registry lacks relative to 1.7.
"""

import functools
from collections.abc import Sequence
from itertools import zip_longest
from pathlib import Path
from typing import Any

import onnx_ir as ir

from ...runtime.attention.layout import BRANCH_INPUT, CACHE_PARTS, get_cache_names
from ...runtime.engine import TensorSpec
from ...runtime.files import read_json

MOONSHINE_RELEASE = "1.23.2"
SHERPA_RELEASE = "1.28"
EXECUTORCH_RELEASE = "1.3.1"
_MASK = "encoder_attention_mask"
# (num_layers, num_heads, head_dim) of Base and Tiny, which Moonshine's runtime hard-codes.
_BUILT_IN_DIMENSIONS = ((8, 8, 52), (6, 8, 36))


@functools.cache
def _load_runtimes() -> dict[str, Any]:
    return read_json(Path(__file__).with_name("runtimes.json"))


def find_release_error(model: ir.Model, release: str) -> str:
    """Return why a full build of ONNX Runtime `release` rejects `model`, or ""."""
    support = _load_runtimes()["releases"][release]
    nodes = list(model.graph.all_nodes())
    # An .ort file names each node's kernel version, and only those are looked up.
    versions = (n.version or model.opset_imports.get("", 0) for n in nodes if not n.domain)
    opset = max(versions, default=0)
    if opset > support["newest_opset"]:
        return f"opset {opset} is newer than ONNX Runtime {release}"
    if model.ir_version > support["newest_ir"] and not any(node.version for node in nodes):
        return f"IR version {model.ir_version} is newer than ONNX Runtime {release}"
    for node in nodes:
        if node.op_type in support["lacks"]:
            return f"ONNX Runtime {release} has no {node.op_type}"
        for name in support["unknown_attributes"].get(node.op_type, ()):
            if name in node.attributes:
                return f"ONNX Runtime {release} does not know {node.op_type}'s attribute {name}"
    return _find_type_error(model, release)


def _find_type_error(model: ir.Model, release: str) -> str:
    """A release may support an operator and still have no kernel for one of its types."""
    unsupported = _load_runtimes()["releases"][release]["lacks_types"]
    for node in model.graph.all_nodes():
        if uses := _describe_types(node).intersection(unsupported.get(node.op_type, ())):
            side, index, dtype = min(uses).split()
            return f"ONNX Runtime {release} has no {node.op_type} for {dtype} ({side} {index})"
    return ""


def _describe_types(node: ir.Node) -> set[str]:
    """Describe each tensor of a known type as runtimes.json does: "input 1 int8"."""
    return {
        f"{side} {index} {value.dtype.name.lower()}"
        for side, values in (("input", node.inputs), ("output", node.outputs))
        for index, value in enumerate(values)
        if value is not None and value.dtype is not None
    }


def find_reduced_build_error(model: ir.Model) -> str:
    """Return why Moonshine's reduced build rejects a graph read from an .ort file, or ""."""
    kernels = _load_runtimes()["reduced_build"]
    missing = {
        f"{node.op_type} (opset {node.version})"
        for node in model.graph.all_nodes()
        if node.version not in kernels.get(node.domain or "ai.onnx", {}).get(node.op_type, ())
    }
    # It has no schemas, so unlike a full build it ignores unknown attributes.
    if missing:
        return f"Moonshine's reduced build has no kernel for {', '.join(sorted(missing))}"
    return _find_type_error(model, MOONSHINE_RELEASE)


def find_executorch_error(xnnpack_nodes: set[str], operators: set[str]) -> str:
    """Return why the oldest supported ExecuTorch rejects these nodes and operators, or ""."""
    support = _load_runtimes()["executorch"][EXECUTORCH_RELEASE]
    missing = (xnnpack_nodes - set(support["xnnpack_nodes"])) | (operators & set(support["lacks"]))
    return f"ExecuTorch {EXECUTORCH_RELEASE} has no {', '.join(sorted(missing))}" if missing else ""


def find_binding_error(
    inputs: Sequence[TensorSpec], outputs: Sequence[TensorSpec], extra_outputs: list[str]
) -> str:
    """Return the first mismatch with the names and order that every client supports.

    `extra_outputs` names the outputs that follow the caches.
    """
    num_layers = _count_layers(inputs)
    expected = _list_output_names(num_layers) + extra_outputs
    # Newer source graphs have a mask input, which the exact profile preserves.
    unmasked = [spec for spec in inputs if spec.name != _MASK]
    error = find_order_mismatch("input", unmasked, _list_input_names(num_layers))
    return error or find_order_mismatch("output", outputs, expected)


def has_built_in_sizes(num_layers: int, num_heads: int, head_dim: int) -> bool:
    return (num_layers, num_heads, head_dim) in _BUILT_IN_DIMENSIONS


def find_sdk_binding_error(inputs: Sequence[TensorSpec], outputs: Sequence[TensorSpec]) -> str:
    """Moonshine binds by name, apart from the logits."""
    num_layers = _count_layers(inputs)
    names = {spec.name for spec in inputs} - {_MASK}
    if mismatched := sorted(names ^ set(_list_input_names(num_layers))):
        name = mismatched[0]
        return f"it binds by name, and {name} is {'unknown' if name in names else 'missing'}"
    output_names = {spec.name for spec in outputs}
    if missing := sorted(set(get_cache_names("present", num_layers)) - output_names):
        return f"it binds outputs by name, and {missing[0]} is missing"
    dimensions = (num_layers, *_get_head_shape(inputs))
    if dimensions not in _BUILT_IN_DIMENSIONS:
        return f"(num_layers, num_heads, head_dim) = {dimensions} is neither Base's nor Tiny's"
    return find_order_mismatch("output", outputs[:1], ["logits"])


def find_sherpa_binding_error(inputs: Sequence[TensorSpec], outputs: Sequence[TensorSpec]) -> str:
    """sherpa-onnx binds by position, and ignores outputs after the caches."""
    num_layers = _count_layers(inputs)
    mask = [_MASK] if any(spec.name == _MASK for spec in inputs) else []
    expected = _list_output_names(num_layers)
    error = find_order_mismatch("input", inputs, mask + _list_input_names(num_layers))
    if error := error or find_order_mismatch("output", outputs[: len(expected)], expected):
        return f"it binds by position, and {error}"
    is_static = num_layers and all(isinstance(size, int) for size in _get_head_shape(inputs))
    return "" if is_static else "the first cache input must have static num_heads and head_dim"


def find_order_mismatch(side: str, specs: Sequence[TensorSpec], expected: Sequence[str]) -> str:
    for index, (actual, name) in enumerate(zip_longest((spec.name for spec in specs), expected)):
        if actual != name:
            return f"{side} {index} is {actual or 'missing'}, expected {name or 'none'}"
    return ""


def _count_layers(inputs: Sequence[TensorSpec]) -> int:
    return sum(spec.name.startswith("past_key_values.") for spec in inputs) // len(CACHE_PARTS)


def _get_head_shape(inputs: Sequence[TensorSpec]) -> tuple[object, ...]:
    shapes = (spec.shape[1::2] for spec in inputs if spec.name.startswith("past_key_values."))
    return next(shapes, ())


def _list_input_names(num_layers: int) -> list[str]:
    caches = get_cache_names("past_key_values", num_layers)
    return ["input_ids", "encoder_hidden_states", *caches, BRANCH_INPUT]


def _list_output_names(num_layers: int) -> list[str]:
    return ["logits", *get_cache_names("present", num_layers)]
