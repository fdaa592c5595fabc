"""Read untrusted .onnx files, and write .onnx files deterministically."""

import hashlib
from collections.abc import Iterable
from pathlib import Path

import onnx_ir as ir
from google.protobuf.message import DecodeError

from ..runtime.errors import MoonshineError, get_first_line
from ..runtime.files import DATA_SUFFIXES, is_outside

# The protobuf message size limit, minus headroom for the nodes that a pass adds.
MAX_GRAPH_BYTES = 2**31 - 2**24
# Key in a loaded model's `meta`.
EXTERNAL_BYTES = "external_bytes"
_MIN_EXTERNAL_BYTES = 8192
_ALIGNMENT = 4096


def reject_lfs_pointer(path: Path) -> None:
    """Raise if the model file at `path` is empty or is a Git LFS pointer."""
    with path.open("rb") as file:
        header = file.read(40)
    if header.startswith(b"version https://git-lfs"):
        raise MoonshineError(f"{path} is a Git LFS pointer, not a model. Run `git lfs pull`.")
    if not header:
        raise MoonshineError(f"{path} is empty. Download or export it again.")


def load_onnx(path: Path) -> ir.Model:
    """Load a model with its external data, which must be inside the directory of `path`."""
    reject_lfs_pointer(path)
    reject_oversized(path)
    try:
        model = ir.load(path, format="protobuf")
    except (DecodeError, ir.serde.SerdeError) as error:
        raise MoonshineError(
            f"{path} is truncated or is not an ONNX model ({get_first_line(error)}). "
            "Download or export it again."
        ) from error
    if not model.graph.outputs:
        raise MoonshineError(f"{path} contains no ONNX graph. Download or export it again.")
    values = (value for graph in model.graphs() for value in graph.initializers.values())
    external = {v: v.const_value for v in values if isinstance(v.const_value, ir.ExternalTensor)}
    model.meta[EXTERNAL_BYTES] = sum(tensor.nbytes for tensor in external.values())
    reject_oversized(path, model.meta[EXTERNAL_BYTES])
    for value, tensor in external.items():
        value.const_value = _read_external_tensor(path, tensor)
    for node in model.graph.all_nodes():
        for name, attribute in list(node.attributes.items()):
            if isinstance(attribute.value, ir.ExternalTensor):
                tensor = _read_external_tensor(path, attribute.value)
                node.attributes[name] = ir.AttrTensor(name, tensor)
    return model


def reject_oversized(path: Path, external_bytes: int = 0) -> None:
    if path.stat().st_size + external_bytes > MAX_GRAPH_BYTES:
        raise MoonshineError(f"{path} exceeds the 2 GB limit with its weights. Quantize it first.")


def _read_external_tensor(path: Path, tensor: ir.ExternalTensor) -> ir.TensorProtocol:
    location = Path(tensor.location)
    data_path = path.parent / location
    if location.is_absolute() or ".." in location.parts or is_outside(path.parent, location):
        raise MoonshineError(
            f"{path} references external data {tensor.location!r} outside its directory. "
            "Save it again with the data file in the same directory."
        )
    if not data_path.is_file():
        raise MoonshineError(f"{path} needs the missing data file {data_path}. Copy it there.")
    with data_path.open("rb") as file:
        file.seek(tensor.offset or 0)
        content = file.read(min(tensor.nbytes, data_path.stat().st_size))
    if len(content) < tensor.nbytes:
        raise MoonshineError(f"{data_path} is truncated. Download or export it again.")
    proto = ir.serde.serialize_tensor(ir.tensor([], dtype=tensor.dtype, name=tensor.name))
    proto.dims[:] = tensor.shape.numpy()
    proto.raw_data = content
    return ir.serde.deserialize_tensor(proto)


def find_data_files(graph_path: Path) -> list[Path]:
    """Return the existing external data files named `graph_path` plus one of DATA_SUFFIXES."""
    candidates = (graph_path.with_name(graph_path.name + suffix) for suffix in DATA_SUFFIXES)
    return [path for path in candidates if path.is_file()]


def serialize_model(model: ir.Model) -> bytes:
    return ir.to_proto(model).SerializeToString(deterministic=True)


def save_with_shared_weights(models: Iterable[tuple[Path, ir.Model]], data_path: Path) -> None:
    """Save `models`, writing each distinct tensor once to `data_path`, page-aligned for mmap."""
    offsets: dict[bytes, int] = {}
    with data_path.open("wb") as file:
        for path, model in models:
            for name, value in model.graph.initializers.items():
                tensor = value.const_value
                if tensor is None or tensor.nbytes < _MIN_EXTERNAL_BYTES:
                    continue
                content = tensor.tobytes()
                digest = hashlib.sha256(content).digest()
                if digest not in offsets:
                    file.write(bytes(-file.tell() % _ALIGNMENT))
                    offsets[digest] = file.tell()
                    file.write(content)
                offset, shape = offsets[digest], ir.Shape(tensor.shape.numpy())
                value.const_value = ir.ExternalTensor(
                    data_path.name, offset, len(content), tensor.dtype, shape=shape, name=name
                )
            path.write_bytes(serialize_model(model))
