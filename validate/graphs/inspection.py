"""A graph's signature, operators and tensor sizes, and the clients that can load it."""

from collections import Counter
from dataclasses import asdict
from pathlib import Path
from typing import Any

import onnx_ir as ir
from onnx_ir.passes.common import ShapeInferencePass

from ...graph.dataflow import list_constants
from ...graph.ort_file import load_graph
from ...runtime.attention.layout import (
    ATTENTION_DECODER_FILE,
    ENCODER_FILE,
    PLAIN_DECODER_FILE,
    TOKENS_FILE,
)
from ...runtime.engine import TensorSpec
from ...runtime.errors import MoonshineError
from ...runtime.files import TOKENIZER_FILE
from ...runtime.streaming.sdk_contract import SDK_CONFIG_FILE, SDK_FILES, is_sdk_graph
from ..clients.requirements import (
    MOONSHINE_RELEASE,
    SHERPA_RELEASE,
    find_reduced_build_error,
    find_release_error,
    find_sdk_binding_error,
    find_sherpa_binding_error,
)

PLAIN_RUNTIME = f"ONNX Runtime {MOONSHINE_RELEASE}"
REDUCED_BUILD = "Moonshine's reduced build"
MOONSHINE_VOICE = "moonshine-voice"
SHERPA = "sherpa-onnx"
_LARGEST_TENSOR_COUNT = 5
_MOONSHINE_FILES = (ENCODER_FILE, PLAIN_DECODER_FILE, TOKENIZER_FILE)
_CLIENT_FILES = {
    REDUCED_BUILD: _MOONSHINE_FILES,
    MOONSHINE_VOICE: _MOONSHINE_FILES,
    SHERPA: (ENCODER_FILE, PLAIN_DECODER_FILE, TOKENS_FILE),
}


def inspect_path(path: Path) -> dict[str, Any]:
    """Describe a graph, or every graph of an export. In "loads", None means no error."""
    if not path.is_dir():
        graph = describe_graph(path)
        return {"graphs": {path.name: graph}, "loads": graph["loads"]}
    graphs = {name: describe_graph(path / name) for name in list_graphs(path)}
    loads = {}
    files = _CLIENT_FILES
    if (path / SDK_CONFIG_FILE).exists():
        files = dict.fromkeys(_CLIENT_FILES, SDK_FILES)
    for client in (PLAIN_RUNTIME, *files):
        required = files.get(client, tuple(graphs))
        used = [*required, ATTENTION_DECODER_FILE]
        messages = [f"{name} is missing" for name in required if not (path / name).is_file()]
        errors = ((name, graphs[name]["loads"][client]) for name in used if name in graphs)
        messages += [f"{name}: {error}" for name, error in errors if error]
        loads[client] = messages[0] if messages else None
    return {"graphs": graphs, "loads": loads}


def list_graphs(directory: Path) -> list[str]:
    """transformers.js and optimum keep their graphs in onnx/."""
    entries = (*directory.iterdir(), *directory.glob("onnx/*"))
    paths = (path.relative_to(directory) for path in entries)
    files = sorted(path.as_posix() for path in paths if path.suffix.lower() in (".onnx", ".ort"))
    if not files:
        raise MoonshineError(f"{directory} has no .onnx or .ort graph. Pass a graph or an export.")
    return files


def describe_graph(path: Path) -> dict[str, Any]:
    model = load_graph(path)
    if path.suffix.lower() != ".ort":
        # An .onnx file may omit the intermediate types, on which kernel selection depends.
        ShapeInferencePass(check_type=False, strict_mode=False, data_prop=False)(model)
    inputs = to_tensor_specs([value for value in model.graph.inputs if not value.is_initializer()])
    outputs = to_tensor_specs(list(model.graph.outputs))
    tensors = collect_tensors(model)
    bytes_by_dtype: Counter[str] = Counter()
    for tensor in tensors.values():
        bytes_by_dtype[tensor.dtype.numpy().name] += tensor.nbytes
    size = path.stat().st_size
    if size > bytes_by_dtype.total():
        bytes_by_dtype["nodes and names"] = size - bytes_by_dtype.total()
    largest = sorted(tensors.items(), key=lambda item: -item[1].nbytes)[:_LARGEST_TENSOR_COUNT]
    return {
        "size": size,
        "opsets": {domain or "ai.onnx": version for domain, version in model.opset_imports.items()},
        "inputs": [asdict(spec) for spec in inputs],
        "outputs": [asdict(spec) for spec in outputs],
        "operators": dict(count_operators(model).most_common()),
        "bytes": dict(bytes_by_dtype.most_common()),
        "largest_tensors": {name: tensor.nbytes for name, tensor in largest},
        "loads": _find_load_errors(model, path.suffix.lower() == ".ort", inputs, outputs),
    }


def to_tensor_specs(values: list[ir.Value]) -> list[TensorSpec]:
    return [
        TensorSpec(
            f"{value.name}",
            value.dtype.numpy().name if value.dtype else "unknown",
            tuple(size if isinstance(size, int) else size.value for size in value.shape or ()),
        )
        for value in values
    ]


def count_operators(model: ir.Model) -> Counter[str]:
    return Counter(node.op_type for node in model.graph.all_nodes() if node.op_type != "Constant")


def collect_tensors(model: ir.Model) -> dict[str, Any]:
    return {
        f"{value.name}": ir.convenience.get_const_tensor(value) for value in list_constants(model)
    }


def _find_load_errors(
    model: ir.Model, is_ort: bool, inputs: list[TensorSpec], outputs: list[TensorSpec]
) -> dict[str, str | None]:
    release_error = find_release_error(model, MOONSHINE_RELEASE)
    if inputs and inputs[0].name == "input_values":
        moonshine = sherpa = "" if len(inputs) <= 2 else "an encoder takes audio and at most a mask"
    elif is_sdk_graph([spec.name for spec in inputs]):
        moonshine, sherpa = "", "it runs no streaming Moonshine"
    else:
        moonshine = find_sdk_binding_error(inputs, outputs)
        sherpa = find_sherpa_binding_error(inputs, outputs)
    format_error = "" if is_ort else "it loads only .ort files"
    errors = {
        PLAIN_RUNTIME: release_error,
        REDUCED_BUILD: format_error or find_reduced_build_error(model) or moonshine,
        MOONSHINE_VOICE: format_error or release_error or moonshine,
        SHERPA: find_release_error(model, SHERPA_RELEASE) or sherpa,
    }
    return {client: error or None for client, error in errors.items()}
