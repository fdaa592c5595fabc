"""Convert an .ort file to an ONNX graph, and write .ort files deterministically."""

import functools
import importlib
import struct
import tempfile
from pathlib import Path
from typing import Any

import flatbuffers
import onnx
import onnx_ir as ir
from onnx import helper

from ..runtime.errors import MoonshineError, get_first_line
from ..runtime.onnx_engine import build_session_options, import_onnxruntime
from .onnx_file import load_onnx, reject_lfs_pointer, reject_oversized, serialize_model

ORT_IDENTIFIER = b"ORTM"
_ATTRIBUTE = onnx.AttributeProto
_DIM_VALUE = 1
_DIM_PARAM = 2
_TENSOR_TYPE = 1
# Byte offsets in ONNX Runtime's schema: in the vtable of Node, and in the EdgeEnd struct.
_IMPLICIT_INPUTS_FIELD = 28
_DST_ARG_INDEX_OFFSET = 8


@functools.cache
def load_schema(table: str) -> Any:
    """Return the module of one table of the FlatBuffers schema that ONNX Runtime ships."""
    # Importing this package puts the generated modules on the import path.
    importlib.import_module("onnxruntime.tools.ort_format_model")
    return importlib.import_module(f"ort_flatbuffers_py.fbs.{table}")


def read_vector(table: Any, field: str) -> list[Any]:
    get_item = getattr(table, field)
    return [get_item(index) for index in range(getattr(table, f"{field}Length")())]


def load_graph(path: Path) -> ir.Model:
    """Load an .onnx or .ort file. Nodes from an .ort file carry their kernel's `version`."""
    if not path.is_file():
        raise MoonshineError(f"{path} is not a file. Pass an .onnx or .ort graph.")
    return load_ort(path) if path.suffix.lower() == ".ort" else load_onnx(path)


def load_ort(path: Path) -> ir.Model:
    reject_lfs_pointer(path)
    reject_oversized(path)
    content = path.read_bytes()
    corrupt_error = MoonshineError(
        f"{path} is truncated or is not an .ort model. Download or export it again."
    )
    if content[4:8] != ORT_IDENTIFIER:
        raise corrupt_error
    versions: dict[tuple[str, str], int] = {}
    try:
        root = load_schema("InferenceSession").InferenceSession.GetRootAs(content).Model()
        proto = onnx.ModelProto(ir_version=root.IrVersion())
        _read_graph(root.Graph(), proto.graph, versions)
        opsets = {_to_str(o.Domain()): o.Version() for o in read_vector(root, "OpsetImport")}
        properties = read_vector(root, "MetadataProps")
        metadata = {_to_str(p.Key()): _to_str(p.Value()) for p in properties}
    except (struct.error, ValueError, TypeError, IndexError, AttributeError, KeyError) as error:
        raise corrupt_error from error
    model = ir.from_proto(proto)
    model.metadata_props.update(metadata)
    for node in model.graph.all_nodes():
        node.version = versions[node.domain, node.op_type]
    # The file imports every domain known to its writer, and an older reader may lack some.
    domains = {"", *(domain for domain, _ in versions)}
    model.opset_imports.update({d: v for d, v in sorted(opsets.items()) if d in domains})
    model.graph.sort()
    return model


def _to_str(raw: bytes | None) -> str:
    return (raw or b"").decode()


def _read_graph(source: Any, graph: onnx.GraphProto, versions: dict[tuple[str, str], int]) -> None:
    graph.name = "graph"
    for tensor in sorted(read_vector(source, "Initializers"), key=lambda t: t.Name()):
        _read_tensor(tensor, graph.initializer.add())
    args = {arg.Name(): arg for arg in read_vector(source, "NodeArgs")}
    graph.input.extend(_read_value_info(args[name]) for name in read_vector(source, "Inputs"))
    graph.output.extend(_read_value_info(args[name]) for name in read_vector(source, "Outputs"))
    skipped_names = {"", *(output.name for output in graph.output)}
    for fb_node in read_vector(source, "Nodes"):
        node = graph.node.add(
            name=_to_str(fb_node.Name()),
            op_type=_to_str(fb_node.OpType()),
            domain=_to_str(fb_node.Domain()),
            input=map(_to_str, read_vector(fb_node, "Inputs")),
            output=map(_to_str, read_vector(fb_node, "Outputs")),
        )
        versions[node.domain, node.op_type] = fb_node.SinceVersion()
        # Element types determine kernel support. Intermediate shapes are inferred again later.
        for name in sorted(set(node.output) - skipped_names):
            if tensor := _read_tensor_type(args[name.encode()]):
                value_info = helper.make_tensor_value_info(name, tensor.ElemType(), None)
                graph.value_info.append(value_info)
        for attribute in sorted(read_vector(fb_node, "Attributes"), key=lambda a: a.Name()):
            target = node.attribute.add(name=_to_str(attribute.Name()), type=attribute.Type())
            _read_attribute(attribute, target, versions)


def _read_attribute(
    fb_attribute: Any, target: onnx.AttributeProto, versions: dict[tuple[str, str], int]
) -> None:
    match target.type:
        case _ATTRIBUTE.FLOAT:
            target.f = fb_attribute.F()
        case _ATTRIBUTE.INT:
            target.i = fb_attribute.I()
        case _ATTRIBUTE.STRING:
            target.s = fb_attribute.S() or b""
        case _ATTRIBUTE.TENSOR:
            _read_tensor(fb_attribute.T(), target.t)
        case _ATTRIBUTE.GRAPH:
            _read_graph(fb_attribute.G(), target.g, versions)
        case _ATTRIBUTE.FLOATS:
            target.floats.extend(read_vector(fb_attribute, "Floats"))
        case _ATTRIBUTE.INTS:
            target.ints.extend(read_vector(fb_attribute, "Ints"))
        case _ATTRIBUTE.STRINGS:
            target.strings.extend(read_vector(fb_attribute, "Strings"))
        case _:
            raise ValueError(f"unsupported attribute type {target.type}")


def _read_tensor(fb_tensor: Any, target: onnx.TensorProto) -> None:
    target.name = _to_str(fb_tensor.Name())
    target.data_type = fb_tensor.DataType()
    target.dims.extend(read_vector(fb_tensor, "Dims"))
    target.string_data.extend(read_vector(fb_tensor, "StringData"))
    if fb_tensor.RawDataLength():
        target.raw_data = fb_tensor.RawDataAsNumpy().tobytes()


def _read_tensor_type(node_arg: Any) -> Any:
    type_info = node_arg.Type()
    if type_info is None or type_info.ValueType() != _TENSOR_TYPE:
        return None
    tensor = load_schema("TensorTypeAndShape").TensorTypeAndShape()
    tensor.Init(type_info.Value().Bytes, type_info.Value().Pos)
    return tensor


def _read_value_info(node_arg: Any) -> onnx.ValueInfoProto:
    name = _to_str(node_arg.Name())
    tensor = _read_tensor_type(node_arg)
    if tensor is None:
        return onnx.ValueInfoProto(name=name)
    shape = tensor.Shape()
    dims = None if shape is None else [_read_dim(d.Value()) for d in read_vector(shape, "Dim")]
    return helper.make_tensor_value_info(name, tensor.ElemType(), dims)


def _read_dim(dimension: Any) -> int | str | None:
    dim_type = dimension.DimType() if dimension else 0
    if dim_type == _DIM_VALUE:
        return dimension.DimValue()
    return _to_str(dimension.DimParam()) if dim_type == _DIM_PARAM else None


def save_ort(model: ir.Model, path: Path) -> None:
    """Write `model` to `path` in ORT format, with graph optimizations disabled."""
    options = build_session_options(threads=1, optimize=False)
    options.add_session_config_entry("session.disable_prepacking", "1")
    with tempfile.TemporaryDirectory(dir=path.parent, prefix=".") as temp_directory:
        onnx_path = Path(temp_directory, "model.onnx")
        ort_path = Path(temp_directory, "model.ort")
        onnx_path.write_bytes(serialize_model(model))
        options.optimized_model_filepath = str(ort_path)
        try:
            import_onnxruntime().InferenceSession(
                str(onnx_path), options, ["CPUExecutionProvider"], enable_fallback=False
            )
        except Exception as error:  # ONNX Runtime's exceptions have no common base class
            raise MoonshineError(
                f"ONNX Runtime cannot write {path} ({get_first_line(error)}). "
                "Check the source graph and the free disk space."
            ) from error
        content = bytearray(ort_path.read_bytes())
    _sort_implicit_inputs(content)
    with path.open("wb") as file:
        file.writelines(_sort_kernel_table(content))


def save_optimized(source: Path, path: Path) -> None:
    """Convert `source` to ORT format with extended graph optimizations, as Moonshine does."""
    runtime = import_onnxruntime()
    options = build_session_options(threads=1, optimize=True)
    options.graph_optimization_level = runtime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = str(path)
    runtime.InferenceSession(str(source), options, ["CPUExecutionProvider"])


def _sort_implicit_inputs(content: bytearray) -> None:
    """Sort the implicit inputs of each If by name, and update the argument indices of their edges.

    If a branch contains several nested Ifs, ONNX Runtime orders these inputs by memory address.
    """
    graph = load_schema("InferenceSession").InferenceSession.GetRootAs(content).Model().Graph()
    new_indices: dict[tuple[int, int], int] = {}
    for node in read_vector(graph, "Nodes"):
        if not (names := read_vector(node, "ImplicitInputs")):
            continue
        start = node._tab.Vector(node._tab.Offset(_IMPLICIT_INPUTS_FIELD))
        slots = range(start, start + 4 * len(names), 4)
        string_offsets = [node._tab.Indirect(slot) for slot in slots]
        for new, old in enumerate(sorted(range(len(names)), key=names.__getitem__)):
            struct.pack_into("<I", content, slots[new], string_offsets[old] - slots[new])
            new_indices[node.Index(), node.InputsLength() + old] = node.InputsLength() + new
    for edges in read_vector(graph, "NodeEdges"):
        ends = [(edges.NodeIndex(), end) for end in read_vector(edges, "InputEdges")]
        ends += [(end.NodeIndex(), end) for end in read_vector(edges, "OutputEdges")]
        for consumer, end in ends:
            if index := new_indices.get((consumer, end.DstArgIndex())):
                struct.pack_into("<i", content, end._tab.Pos + _DST_ARG_INDEX_OFFSET, index)


def _sort_kernel_table(content: bytearray) -> tuple[bytes, memoryview]:
    """Sort KernelTypeStrResolver, which ONNX Runtime writes in a randomly seeded hash map's order.

    FlatBuffers are built back to front and this table is written after the model, so the model's
    bytes are unchanged. Return the rebuilt prefix of `content`, and the model's bytes.
    """
    session = load_schema("InferenceSession").InferenceSession.GetRootAs(content)
    position = session.Model()._tab.Pos
    vtable = position - int.from_bytes(content[position : position + 4], "little", signed=True)
    start = min(position, vtable)
    model_bytes = memoryview(content)[start:]

    # Placeholder for the model: large enough to contain its table offset, and equally aligned.
    stub_size = position - start + 8 + (len(model_bytes) - (position - start)) % 8
    builder: Any = flatbuffers.Builder(1 << 16)
    builder.Pad(stub_size)
    builder.minalign = 8

    def add_table(name: str, **fields: int) -> int:
        module = load_schema(name)
        module.Start(builder)
        for field, value in fields.items():
            getattr(module, f"Add{field}")(builder, value)
        return module.End(builder)

    def add_vector(offsets: list[int]) -> int:
        builder.StartVector(4, len(offsets), 4)
        for offset in reversed(offsets):
            builder.PrependUOffsetTRelative(offset)
        return builder.EndVector()

    def add_type_entry(entry: Any) -> int:
        arguments = [
            add_table("ArgTypeAndIndex", ArgType=argument.ArgType(), Index=argument.Index())
            for argument in read_vector(entry, "Args")
        ]
        name = builder.CreateString(entry.KernelTypeStr())
        return add_table("KernelTypeStrArgsEntry", KernelTypeStr=name, Args=add_vector(arguments))

    def add_operator_entry(entry: Any) -> int:
        types = sorted(read_vector(entry, "KernelTypeStrArgs"), key=lambda t: t.KernelTypeStr())
        return add_table(
            "OpIdKernelTypeStrArgsEntry",
            KernelTypeStrArgs=add_vector([add_type_entry(item) for item in types]),
            OpId=builder.CreateString(entry.OpId()),
        )

    operators = read_vector(session.KernelTypeStrResolver(), "OpKernelTypeStrArgs")
    entries = [add_operator_entry(entry) for entry in sorted(operators, key=lambda o: o.OpId())]
    resolver = add_table("KernelTypeStrResolver", OpKernelTypeStrArgs=add_vector(entries))
    root = add_table(
        "InferenceSession",
        KernelTypeStrResolver=resolver,
        OrtVersion=builder.CreateString(session.OrtVersion()),
        Model=stub_size - (position - start),
    )
    builder.Finish(root, file_identifier=ORT_IDENTIFIER)
    return bytes(builder.Output()[:-stub_size]), model_bytes
