"""The structural diff of two graphs, and the first tensor whose values differ."""

from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir

from ...graph.onnx_file import serialize_model
from ...graph.ort_file import load_graph
from ...runtime.attention.layout import BRANCH_INPUT
from ...runtime.engine import Tensors
from ...runtime.errors import MoonshineError
from ...runtime.onnx_engine import OnnxEngine
from ...surgery.passes.inline_branch import InlineBranch
from ..metrics import compute_max_error
from .inspection import collect_tensors, count_operators, list_graphs, to_tensor_specs
from .splice_check import build_sample_feed, list_branch_settings


def compare_paths(path: Path, other: Path, tolerance: float = 0.0) -> dict[str, dict[str, Any]]:
    """Compare two graphs, or the graphs that two exports have in common."""
    if path.is_dir() != other.is_dir():
        raise MoonshineError(f"{path} and {other} must be both files or both directories.")
    if not path.is_dir():
        return {path.name: compare_graphs(load_graph(path), load_graph(other), tolerance)}
    names = [name for name in list_graphs(path) if (other / name).is_file()]
    if not names:
        raise MoonshineError(f"{path} and {other} have no graph of the same name. Pass two files.")
    return {
        name: compare_graphs(load_graph(path / name), load_graph(other / name), tolerance)
        for name in names
    }


def compare_graphs(model: ir.Model, other: ir.Model, tolerance: float) -> dict[str, Any]:
    """Describe `model` as a change from `other`."""
    counts = count_operators(model)
    other_counts = count_operators(other)
    tensors = collect_tensors(model)
    other_tensors = collect_tensors(other)
    return {
        "inputs": _diff_signature(list(model.graph.inputs), list(other.graph.inputs)),
        "outputs": _diff_signature(list(model.graph.outputs), list(other.graph.outputs)),
        "operators": {
            name: counts[name] - other_counts[name]
            for name in sorted(counts | other_counts)
            if counts[name] != other_counts[name]
        },
        "tensors": _diff_by_name(
            tensors, other_tensors, lambda a, b: a.shape == b.shape and a.tobytes() == b.tobytes()
        ),
        "runs": [
            _find_first_difference(model, other, cached, tolerance)
            for cached in list_branch_settings(model)
        ],
    }


def _diff_by_name(new: dict[str, Any], old: dict[str, Any], is_equal: Any) -> dict[str, list[str]]:
    return {
        "added": [name for name in new if name not in old],
        "removed": [name for name in old if name not in new],
        "changed": [name for name in new if name in old and not is_equal(new[name], old[name])],
    }


def _diff_signature(values: list[ir.Value], others: list[ir.Value]) -> dict[str, list[str]]:
    new, old = _get_static_types(values), _get_static_types(others)
    orders = zip(
        (name for name in new if name in old), (name for name in old if name in new), strict=True
    )
    moved = [a for a, b in orders if a != b]
    return _diff_by_name(new, old, lambda a, b: a == b) | {"moved": moved}


def _get_static_types(values: list[ir.Value]) -> dict[str, Any]:
    """Return each value's dtype and shape by name, with None for a symbolic dimension."""
    return {
        spec.name: (spec.dtype, [size if isinstance(size, int) else None for size in spec.shape])
        for spec in to_tensor_specs(values)
    }


def _find_first_difference(
    model: ir.Model, other: ir.Model, cached: bool, tolerance: float
) -> dict[str, Any]:
    feed = build_sample_feed(other, cached) | build_sample_feed(model, cached)
    branch = "then" if cached else "else"
    run: dict[str, Any] = {"branch": branch if BRANCH_INPUT in feed else None}
    flat, other_flat = (InlineBranch(BRANCH_INPUT, cached)(m.clone()).model for m in (model, other))
    values = _collect_node_outputs(flat)
    other_values = _collect_node_outputs(other_flat)
    # Exporters number their values, so an intermediate name matches only if the op type does too.
    outputs = {value.name for value in flat.graph.outputs}
    shared = [
        n
        for n in values
        if n in other_values
        and (n in outputs or _get_op_type(values[n]) == _get_op_type(other_values[n]))
    ]
    run |= {"shared_tensors": len(shared), "first_difference": None}
    if not shared:
        return run
    actual = _fetch_values(flat, [values[n] for n in shared], feed)
    expected = _fetch_values(other_flat, [other_values[n] for n in shared], feed)
    for name in shared:
        a, b = actual[name].astype(np.float64), expected[name].astype(np.float64)
        if np.array_equal(a, b, equal_nan=True):
            continue
        if (error := compute_max_error(a, b)) > tolerance:
            run["first_difference"] = {
                "tensor": name,
                "operator": _get_op_type(values[name]),
                "deviation": min(error, 1e30),
                "shapes": [a.shape, b.shape],
            }
            break
    return run


def _get_op_type(value: ir.Value) -> str:
    node = value.producer()
    return node.op_type if node else ""


def _collect_node_outputs(model: ir.Model) -> dict[str, ir.Value]:
    model.graph.sort()
    nodes = (node for node in model.graph if node.op_type != "Constant")
    return {value.name: value for node in nodes for value in node.outputs if value.name}


def _fetch_values(model: ir.Model, outputs: list[ir.Value], feed: Tensors) -> dict[str, np.ndarray]:
    model.graph.outputs.clear()
    model.graph.outputs.extend(outputs)
    return OnnxEngine(serialize_model(model), optimize=False).run(feed)
