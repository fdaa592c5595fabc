"""Reading saved ExecuTorch and Core ML programs, to check them without their target runtimes."""

import functools
import importlib.resources
import json
import re
import struct
import subprocess
import sys
import tempfile
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
from flatbuffers.number_types import Uint8Flags, Uint32Flags
from flatbuffers.table import Table

from ...catalog.validation_report import Check, Metric, build_check
from ...runtime.engine import Engine, Signature, Tensors, TensorSpec
from ...runtime.errors import MoonshineError, get_first_line
from ...runtime.streaming.coreml_engine import (
    PACKAGE_DATA,
    CoreMLEngine,
    read_signature,
    wrap_coreml_errors,
)
from ...runtime.streaming.formats import Format
from ..clients.requirements import find_executorch_error

_MATMUL_OPS = re.compile(r"^(b?mm|addmm|baddbmm|matmul|linear|conv.*|mv|dot|einsum)$")
_ELEMENTWISE_NODES = ("XNNAdd", "XNNSubtract", "XNNMultiply", "XNNDiv", "XNNMinimum", "XNNMaximum")
_FLOAT_TENSOR_TAG = 1
PAYLOAD_ROOT = "lowered_module"
HAS_APPLE_RUNTIME = sys.platform == "darwin"


def read_program(path: Path) -> Any:
    from executorch.exir._serialize._program import deserialize_pte_binary

    try:
        return deserialize_pte_binary(path.read_bytes()).program
    except Exception as error:  # the reader runs flatc and parses its output
        raise MoonshineError(
            f"{path} is not an ExecuTorch program ({get_first_line(error)}). Export it again."
        ) from error


def check_program(directory: Path, name: str) -> list[Check]:
    """Check the operators of all methods in the .pte file `name`."""
    program = read_program(directory / name)
    portable_ops = Counter[str]()
    qualified_names = set[str]()
    xnnpack_nodes = list[str]()
    other_delegate_count = 0
    for plan in program.execution_plan:
        for step in (item.instr_args for item in plan.chains[0].instructions):
            if hasattr(step, "op_index"):
                operator = plan.operators[step.op_index]
                portable_ops[operator.name.split("::")[-1]] += 1
                qualified_names.add(f"{operator.name}.{operator.overload}")
            elif hasattr(step, "delegate_index"):
                delegate = plan.delegates[step.delegate_index]
                if delegate.id == "XnnpackBackend":
                    payload = program.backend_delegate_data[delegate.processed.index].data
                    xnnpack_nodes += _read_node_types(payload)
                else:
                    other_delegate_count += 1
    error = find_executorch_error(set(xnnpack_nodes), qualified_names)
    return [
        _check_delegation(name, portable_ops, len(xnnpack_nodes) + other_delegate_count),
        build_check("older runtimes' operators", [name], error=error),
    ]


def _check_delegation(name: str, portable_ops: Counter[str], delegated_count: int) -> Check:
    """No matmul may run on a portable kernel."""
    matmuls = sorted(filter(_MATMUL_OPS.match, portable_ops))
    fraction = delegated_count / max(delegated_count + portable_ops.total(), 1)
    listed = ", ".join(f"{kernel} x{count}" for kernel, count in sorted(portable_ops.items()))
    return build_check(
        "delegation",
        [name],
        [Metric("share of operators delegated", fraction)],
        f"{', '.join(matmuls)} fell back to a portable kernel" if matmuls else "",
        note=f"{name}: {fraction:.0%} delegated" + (f", all but {listed}" if portable_ops else ""),
    )


def _read_node_types(payload: bytes) -> list[str]:
    """A header locates the graph's FlatBuffer. The numbers are field offsets in its schema.fbs."""
    (start,) = struct.unpack_from("<I", payload, 10)
    graph = Table(payload, start + struct.unpack_from("<I", payload, start)[0])
    constant_ids = {
        value.GetSlot(16, 0, Uint32Flags)
        for tag, value in _read_unions(graph, 8)
        if tag == _FLOAT_TENSOR_TAG and value.GetSlot(10, 0, Uint32Flags)
    }
    types = []
    for tag, node in _read_unions(graph, 6):
        name = _load_node_names().get(tag, f"XNNPACK node type {tag}")
        input_ids = (node.GetSlot(field, 0, Uint32Flags) for field in (4, 6))
        # ExecuTorch 1.3.1 loads such a node, frees its constant and then reads the freed memory.
        has_constant = name in _ELEMENTWISE_NODES and constant_ids.intersection(input_ids)
        types.append(f"{name} with a constant operand" if has_constant else name)
    return types


def _read_unions(graph: Any, field: int) -> Iterator[tuple[Any, Any]]:
    """Yield the tag and the member of the union that starts each table of a vector."""
    vector = graph.Offset(field)
    for index in range(graph.VectorLen(vector)):
        element: Any = Table(graph.Bytes, graph.Indirect(graph.Vector(vector) + 4 * index))
        member = Table(graph.Bytes, element.Indirect(element.Pos + element.Offset(6)))
        yield element.GetSlot(4, 0, Uint8Flags), member


@functools.cache
def _load_node_names() -> dict[Any, str]:
    """Return the members of the schema's node union by tag. Tags count from 1."""
    schema = importlib.resources.read_text(
        "executorch.backends.xnnpack.serialization", "schema.fbs"
    )
    union = schema.partition("union XNodeUnion {")[2].partition("}")[0]
    return dict(enumerate(re.findall(r"^\s*(XNN\w+)", union, re.MULTILINE), 1))


def _evaluate_silu(op: Any) -> np.ndarray:
    return op.x.val * (1 + np.tanh(op.x.val / 2)) / 2


def _evaluate_mean(op: Any) -> np.ndarray:
    return op.x.val.mean(tuple(op.axes.val), keepdims=bool(op.keep_dims.val))


# coremltools can constant-fold every other operation that we use.
_EXTRA_KERNELS: dict[str, Callable[[Any], np.ndarray]] = {
    "silu": _evaluate_silu,
    "reduce_mean": _evaluate_mean,
}


def has_native_engine(fmt: Format) -> bool:
    """Whether this machine can validate `fmt` with the format's own engine.

    A .pte requests every compute unit, and the GPU of a virtual Mac gives wrong results.
    """
    if not fmt.is_core_ml:
        return True
    return HAS_APPLE_RUNTIME and not (fmt.engine == "executorch" and _is_virtual_mac())


def _is_virtual_mac() -> bool:
    process = subprocess.run(["/usr/sbin/sysctl", "-n", "kern.hv_vmm_present"], capture_output=True)
    return process.stdout.strip() == b"1"


def load_substitute_engine(path: Path, specs: Signature) -> Engine:
    """Return an engine for a Core ML format whose own engine cannot run here."""
    return CoreMLPackage(path) if path.suffix == ".mlpackage" else CoreMLProgram(path, *specs)


class CoreMLPackage:
    """An .mlpackage, read back from disk."""

    def __init__(self, path: Path) -> None:
        with wrap_coreml_errors("read", path) as coremltools:
            from coremltools.converters.mil.frontend.milproto.load import load

            spec = coremltools.utils.load_spec(str(path / PACKAGE_DATA / "model.mlmodel"))
            self.inputs, self.outputs = read_signature(spec)
            program = load(spec, spec.specificationVersion, str(path / PACKAGE_DATA / "weights"))
            self._function = program.functions["main"]
            self._operations = [
                op for op in self._function.operations if any(v.val is None for v in op.outputs)
            ]

    def run(self, feed: Tensors) -> dict[str, np.ndarray]:
        for name, variable in self._function.inputs.items():
            variable._sym_val = SimpleNamespace(val=feed[name])
        for op in self._operations:
            kernel = _EXTRA_KERNELS.get(op.op_type)
            result = kernel(op) if kernel else op.value_inference()
            values = result if isinstance(result, tuple | list) else [result]
            for variable, value in zip(op.outputs, values, strict=True):
                dtype = np.float32 if np.asarray(value).dtype.kind == "f" else None
                variable._sym_val = SimpleNamespace(val=np.asarray(value, dtype))
        return {variable.name: variable.val for variable in self._function.outputs}


class CoreMLProgram:
    """The Core ML model inside a .pte, extracted and run with the file's argument mapping."""

    def __init__(self, path: Path, inputs: list[TensorSpec], outputs: list[TensorSpec]) -> None:
        from executorch.backends.apple.coreml import executorchcoreml

        program = read_program(path)
        plan = program.execution_plan[0]
        calls = [step.instr_args for step in plan.chains[0].instructions]
        if len(calls) != 1 or plan.name != "forward" or plan.delegates[0].id != "CoreMLBackend":
            raise MoonshineError(f"{path} is not a single call to Core ML. Export it again.")
        with tempfile.TemporaryDirectory() as temp_directory:
            payload = program.backend_delegate_data[plan.delegates[0].processed.index].data
            executorchcoreml.unflatten_directory_contents(bytes(payload), temp_directory)
            root = Path(temp_directory, PAYLOAD_ROOT)
            inner_engine = CoreMLEngine if HAS_APPLE_RUNTIME else CoreMLPackage
            self._model: Engine = inner_engine(root / "model.mlpackage")
            metadata = json.loads((root / "metadata.json").read_bytes())
        # The partitioner may reorder the model's inputs; callers see the method's own order.
        names = metadata["inputNames"] + metadata["outputNames"]
        inner_names = dict(zip(calls[0].args, names, strict=True))
        self._inner_names = {
            spec.name: inner_names.get(index)
            for spec, index in zip(inputs + outputs, plan.inputs + plan.outputs, strict=False)
        }
        self.inputs, self.outputs = (
            [
                _read_tensor_spec(plan.values[index].val, specs[position : position + 1])
                for position, index in enumerate(indices)
            ]
            for specs, indices in ((inputs, plan.inputs), (outputs, plan.outputs))
        )

    def run(self, feed: Tensors) -> dict[str, np.ndarray]:
        result = self._model.run(
            {f"{self._inner_names[p.name]}": feed[p.name] for p in self.inputs}
        )
        return {spec.name: result[f"{self._inner_names[spec.name]}"] for spec in self.outputs}


def _read_tensor_spec(tensor: Any, expected: list[TensorSpec]) -> TensorSpec:
    dtype = {"FLOAT": "float32", "INT": "int32"}.get(tensor.scalar_type.name, "other")
    name = expected[0].name if expected else "an extra tensor"
    return TensorSpec(name, dtype, tuple(tensor.sizes))
