"""The ExecuTorch engine, for one method of a .pte program."""

import importlib
import weakref
from pathlib import Path
from typing import Any

import numpy as np

from ..engine import Signature, Tensors, TensorSpec
from ..errors import MoonshineError, get_first_line, require_devices_extra
from ..native_output import suppress_native_output
from .contract import DECODER, ENCODER

_DTYPES = {3: "int32", 4: "int64", 6: "float32"}


class _Program:
    """One loaded file, shared by the engines of its methods."""

    def __init__(self, path: Path) -> None:
        runtime = importlib.import_module("executorch.runtime").Runtime.get()
        self.program = runtime.load_program(path)


_programs = weakref.WeakValueDictionary[tuple[int, int], _Program]()


def get_method_name(graph: str) -> str:
    return "forward" if graph in (ENCODER, DECODER) else graph


class ExecuTorchEngine:
    """A program binds tensors by position and stores no names, so `signature` supplies them."""

    def __init__(self, path: Path, graph: str, signature: Signature, threads: int = 0) -> None:
        require_devices_extra("Running ExecuTorch programs", "executorch")
        self._torch = importlib.import_module("torch")
        self._path = path
        inputs, outputs = signature
        try:
            with suppress_native_output():
                _set_thread_count(threads)
                key = (path.stat().st_ino, path.stat().st_mtime_ns)
                self._program = _programs.get(key) or _programs.setdefault(key, _Program(path))
                self._method = self._program.program.load_method(get_method_name(graph))
                meta = self._method.metadata
        except (RuntimeError, AttributeError, KeyError, ValueError) as error:
            raise MoonshineError(
                f"ExecuTorch cannot load {path} ({get_first_line(error)}). "
                "Export or download it again."
            ) from error
        self.inputs = _build_specs(inputs, meta.input_tensor_meta, meta.num_inputs())
        self.outputs = _build_specs(outputs, meta.output_tensor_meta, meta.num_outputs())

    def run(self, feed: Tensors) -> dict[str, np.ndarray]:
        tensors = [self._torch.from_numpy(np.ascontiguousarray(feed[p.name])) for p in self.inputs]
        try:
            # Cloning in torch wakes its thread pool, which then spin-waits on ExecuTorch's cores.
            results = self._method._method.call(tensors, clone_outputs=False)
        except RuntimeError as error:
            raise MoonshineError(
                f"ExecuTorch failed while running {self._path} ({get_first_line(error)}). "
                "Check that all files in the directory come from one export."
            ) from error
        return {
            spec.name: result.numpy().copy()
            for spec, result in zip(self.outputs, results, strict=True)
        }


def _set_thread_count(threads: int) -> None:
    """Resize the global thread pool, unless a loaded program still references it."""
    bindings = importlib.import_module("executorch.extension.pybindings.portable_lib")
    if threads and not _programs and bindings._threadpool_get_thread_count() != threads:
        bindings._unsafe_reset_threadpool(threads)


def _build_specs(expected: list[TensorSpec], get_meta: Any, count: int) -> list[TensorSpec]:
    names = [spec.name for spec in expected] + ["an extra tensor"] * count
    return [
        TensorSpec(name, _DTYPES.get(meta.dtype(), "other"), tuple(meta.sizes()))
        for name, meta in zip(names, map(get_meta, range(count)), strict=False)
    ]
