"""The streaming file formats: their graph paths, required packages and engines."""

import importlib
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from ..engine import Engine, Signature
from ..errors import MoonshineError, require_devices_extra
from ..native_output import suppress_native_output
from .contract import DECODER, ENCODER, Contract, DecoderBucket

SHARED_WEIGHTS_FILE = "decoder.onnx_data"
_CORE_ML_WRITERS = ("coremltools.libmilstoragepython", "coremltools.libmodelpackage")

# Called with the path, the graph name, the signature and the thread count.
EngineLoader = Callable[[Path, str, Signature, int], Engine]


@dataclass(frozen=True)
class Format:
    """A file format of a streaming export."""

    name: str
    # The path of a graph, with {} for its name.
    pattern: str
    # How it stores the fast contract's decoder buckets: as files that share one weights file, as
    # methods of one file, or only the largest bucket.
    decoders: Literal["files", "methods", "largest"]
    load_engine: EngineLoader
    # The runtime's identifier in the catalog and --engine, and its display name.
    engine: str
    title: str
    # Required to build and validate it. The validation report records the first one's version.
    packages: tuple[str, ...]
    # Extension modules of `packages` that some platforms have no build of.
    native_modules: tuple[str, ...] = ()
    has_int8: bool = False
    # Whether it runs only on Apple's systems.
    is_core_ml: bool = False
    # Whether several threads may run one loaded graph at once.
    is_reentrant: bool = False
    # anira's engine and provider identifiers, where `engine` is not specific enough.
    anira_engine: str | None = None
    provider: str | None = None

    def get_path(self, graph: str) -> str:
        has_separate_file = graph == ENCODER or self.decoders == "files"
        return self.pattern.format(graph if has_separate_file else DECODER)

    def get_buckets(self, contract: Contract) -> dict[str, DecoderBucket]:
        return contract.get_buckets(largest_only=self.decoders == "largest")

    def get_signatures(self, contract: Contract) -> dict[str, Signature]:
        return contract.get_signatures(largest_only=self.decoders == "largest")

    def list_files(self, contract: Contract) -> list[str]:
        graphs = self.get_signatures(contract)
        files = (file for graph in graphs for file in self.list_graph_files(contract, graph))
        return list(dict.fromkeys(files))

    def list_graph_files(self, contract: Contract, graph: str) -> list[str]:
        """Return the files that `graph` is loaded from, with the graph file last."""
        shares_weights = self.decoders == "files" and contract.is_fast and graph != ENCODER
        path = self.get_path(graph)
        return [SHARED_WEIGHTS_FILE, path] if shares_weights else [path]

    def require_installed(self) -> None:
        require_devices_extra(f"The format {self.name}", *self.packages)
        for module in self.native_modules:
            try:
                with suppress_native_output():
                    importlib.import_module(module)
            except ImportError as error:
                raise MoonshineError(
                    f"The format {self.name} needs {module}, which has no build for this system. "
                    "Use macOS or x86-64 Linux for it."
                ) from error

    def load(self, directory: Path, contract: Contract, graph: str, threads: int) -> Engine:
        signature = self.get_signatures(contract)[graph]
        return self.load_engine(directory / self.get_path(graph), graph, signature, threads)


# Engines are imported lazily, since most installations have only ONNX Runtime.
def _load_onnx_engine(path: Path, graph: str, signature: Signature, threads: int) -> Engine:
    from ..onnx_engine import OnnxEngine

    return OnnxEngine(path, threads)


def _load_executorch_engine(path: Path, graph: str, signature: Signature, threads: int) -> Engine:
    from .executorch_engine import ExecuTorchEngine

    return ExecuTorchEngine(path, graph, signature, threads)


def _load_coreml_engine(path: Path, graph: str, signature: Signature, threads: int) -> Engine:
    from .coreml_engine import CoreMLEngine

    return CoreMLEngine(path)


ONNX = Format(
    name="onnx",
    pattern="{}.onnx",
    decoders="files",
    load_engine=_load_onnx_engine,
    engine="onnxruntime",
    title="ONNX Runtime",
    packages=("onnxruntime", "onnxscript"),
    has_int8=True,
    is_reentrant=True,
)
XNNPACK = Format(
    name="xnnpack",
    pattern="executorch/{}.pte",
    decoders="methods",
    load_engine=_load_executorch_engine,
    engine="executorch",
    title="ExecuTorch with XNNPACK",
    packages=("executorch",),
    has_int8=True,
)
COREML_PTE = Format(
    name="coreml-pte",
    pattern="executorch/{}_coreml.pte",
    decoders="largest",
    load_engine=_load_executorch_engine,
    engine="executorch",
    title="ExecuTorch with Core ML",
    packages=("executorch", "coremltools"),
    native_modules=_CORE_ML_WRITERS,
    is_core_ml=True,
    provider="coreml",
)
MLPACKAGE = Format(
    name="mlpackage",
    pattern="coreml/{}.mlpackage",
    decoders="largest",
    load_engine=_load_coreml_engine,
    engine="coreml",
    title="Core ML (macOS 13, iOS 16)",
    packages=("coremltools", "executorch"),
    native_modules=_CORE_ML_WRITERS,
    is_core_ml=True,
    anira_engine="org.anira-project.models.coreml",
    provider="coreml",
)
FORMATS = {fmt.name: fmt for fmt in (ONNX, XNNPACK, COREML_PTE, MLPACKAGE)}
# The formats that `transcribe --engine` can run on any platform.
ENGINE_FORMATS = {fmt.engine: fmt for fmt in FORMATS.values() if not fmt.is_core_ml}


def find_formats(directory: Path, contract: Contract) -> list[Format]:
    """Return the formats with files in `directory`. A download may contain only one format."""
    return [
        fmt
        for fmt in FORMATS.values()
        if any((directory / name).exists() for name in fmt.list_files(contract))
    ]


def find_format(path: str) -> Format | None:
    """Return the format of the model file at `path`, which may be inside a package."""
    if path.endswith((".ort", Path(SHARED_WEIGHTS_FILE).suffix)):
        return ONNX
    by_suffix = {fmt.pattern.partition("{}")[2]: fmt for fmt in FORMATS.values()}
    matching = [suffix for suffix in by_suffix if path.endswith(suffix) or f"{suffix}/" in path]
    return by_suffix[max(matching, key=len)] if matching else None
