"""The Core ML engine, for .mlpackage files."""

import contextlib
import importlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from ..engine import Signature, Tensors, TensorSpec
from ..errors import MoonshineError, get_first_line

PACKAGE_DATA = "Data/com.apple.CoreML"
_ARRAY_TYPES = {65568: "float32", 131104: "int32"}
# Core ML releases its inputs a second late, on a thread without the GIL, and crashes if that frees
# them. So each engine copies its inputs into buffers that are never freed.
_retained_buffers: list[dict[str, np.ndarray]] = []


@contextlib.contextmanager
def wrap_coreml_errors(action: str, path: Path) -> Iterator[Any]:
    """Yield coremltools, and wrap its exceptions, which have no common base, in MoonshineError."""
    try:
        yield importlib.import_module("coremltools")
    except Exception as error:
        raise MoonshineError(
            f"Core ML cannot {action} {path} ({get_first_line(error)}). Export it again."
        ) from error


def read_signature(specification: Any) -> Signature:
    def to_spec(feature: Any) -> TensorSpec:
        array = feature.type.multiArrayType
        dtype = _ARRAY_TYPES.get(array.dataType, "other")
        return TensorSpec(feature.name, dtype, tuple(array.shape))

    description = specification.description
    return list(map(to_spec, description.input)), list(map(to_spec, description.output))


class CoreMLEngine:
    """Uses CPU_ONLY, the only compute unit that gives float32 results on every Mac."""

    def __init__(self, path: Path) -> None:
        self._path = path
        with wrap_coreml_errors("read", path) as coremltools:
            units = coremltools.ComputeUnit.CPU_ONLY
            self._model = coremltools.models.MLModel(str(path), compute_units=units)
            self.inputs, self.outputs = read_signature(self._model.get_spec())
        self._buffers = {spec.name: np.zeros(spec.shape, spec.dtype) for spec in self.inputs}
        _retained_buffers.append(self._buffers)

    def run(self, feed: Tensors) -> dict[str, np.ndarray]:
        for name, array in self._buffers.items():
            array[...] = feed[name]
        # A compilation failure is only a warning at load time, and raises here.
        with wrap_coreml_errors("run", self._path):
            results = self._model.predict(dict(self._buffers))
        return {name: np.array(result) for name, result in results.items()}
