"""Lowering to Core ML, as a package and inside an ExecuTorch program."""

import hashlib
import json
import tempfile
import uuid
from pathlib import Path
from typing import Any

import coremltools
import torch
from executorch.backends.apple.coreml import executorchcoreml
from executorch.backends.apple.coreml.compiler.coreml_preprocess import CoreMLBackend
from executorch.backends.apple.coreml.partition.coreml_partitioner import CoreMLPartitioner

from ....runtime.streaming.coreml_engine import PACKAGE_DATA
from ....upstream.provenance import hash_file
from ....validate.streaming.programs import PAYLOAD_ROOT
from . import Graph, Lowering
from .to_executorch import write_programs

# iOS 16 and macOS 13 share one specification version.
_SETTINGS: dict[str, Any] = {
    "minimum_deployment_target": coremltools.target.iOS16,
    "compute_precision": coremltools.precision.FLOAT32,
}


def write_mlpackage(lowering: Lowering) -> None:
    for graph in lowering.list_graphs():
        model: Any = coremltools.convert(
            _export_program(graph),
            outputs=[coremltools.TensorType(spec.name) for spec in graph.outputs],
            skip_model_load=True,
            **_SETTINGS,
        )
        specification = model.get_spec()
        for feature, spec in zip(list(specification.description.input), graph.inputs, strict=True):
            if feature.name != spec.name:
                coremltools.utils.rename_feature(specification, feature.name, spec.name)
        package = lowering.get_path(graph.name)
        model.save(str(package))
        _make_reproducible(package, specification)


def write_coreml_pte(lowering: Lowering) -> None:
    def build_partitioner() -> CoreMLPartitioner:
        settings = CoreMLBackend.generate_compile_specs(**_SETTINGS)
        return CoreMLPartitioner(compile_specs=settings, lower_full_graph=True)

    write_programs(lowering, _export_program, build_partitioner, _make_payload_reproducible)


def _export_program(graph: Graph) -> torch.export.ExportedProgram:
    return graph.export_program().run_decompositions({})


def _make_payload_reproducible(payload: bytes) -> bytes:
    with tempfile.TemporaryDirectory() as temp_directory:
        executorchcoreml.unflatten_directory_contents(payload, temp_directory)
        root = Path(temp_directory, PAYLOAD_ROOT)
        package = root / "model.mlpackage"
        metadata = root / "metadata.json"
        specification = coremltools.utils.load_spec(str(package / PACKAGE_DATA / "model.mlmodel"))
        _make_reproducible(package, specification)
        (root / "debug_info.json").unlink(missing_ok=True)
        # Devices cache the compiled model under this identifier, so derive it from the content.
        hashes = "".join(hash_file(file) for file in sorted(package.rglob("*")) if file.is_file())
        override = {"identifier": f"executorch_{_make_uuid(hashes)}"}
        metadata.write_text(json.dumps(json.loads(metadata.read_bytes()) | override))
        return _serialize_directory(root)


def _serialize_directory(root: Path) -> bytes:
    """Serialize `root` as the delegate reads it: the file contents, then a reversed JSON tree.

    ExecuTorch's own serializer depends on the file system's directory listing order.
    """
    content = bytearray()
    nodes = []

    def add_node(path: Path) -> int:
        children = {child.name: add_node(child) for child in sorted(path.glob("*"))}
        size = path.stat().st_size if path.is_file() else 0
        region = {"offset": len(content) if size else 0, "size": size}
        content.extend(path.read_bytes() if size else b"")
        kind = int(path.is_dir())
        nodes.append({"children": children, "dataRegion": region, "kind": kind, "name": path.name})
        return len(nodes) - 1

    add_node(root)
    return bytes(content) + json.dumps({"nodes": nodes}, separators=(",", ":")).encode()[::-1]


def _make_reproducible(package: Path, specification: Any) -> None:
    """Remove the date, the stack traces, the random identifiers and the order of hash maps."""
    metadata = specification.description.metadata.userDefined
    metadata.pop("com.github.apple.coremltools.conversion_date", None)
    serialized = specification.SerializeToString(deterministic=True)
    (package / PACKAGE_DATA / "model.mlmodel").write_bytes(serialized)
    (package / "executorch_debug_handle_mapping.json").unlink(missing_ok=True)
    manifest = json.loads((package / "Manifest.json").read_bytes())
    entries = manifest["itemInfoEntries"]
    manifest["rootModelIdentifier"] = _make_uuid(entries[manifest["rootModelIdentifier"]]["path"])
    manifest["itemInfoEntries"] = {_make_uuid(entry["path"]): entry for entry in entries.values()}
    (package / "Manifest.json").write_text(json.dumps(manifest, indent=4, sort_keys=True))


def _make_uuid(text: str) -> str:
    return str(uuid.UUID(bytes=hashlib.sha256(text.encode()).digest()[:16], version=4))
