"""The ONNX Runtime engine."""

import os
from pathlib import Path
from typing import Any

import numpy as np

from .engine import Tensors, TensorSpec
from .errors import MoonshineError, get_first_line


def import_onnxruntime() -> Any:
    """Import ONNX Runtime, which reads its telemetry switch only on first import."""
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    import onnxruntime

    return onnxruntime


def build_session_options(threads: int, optimize: bool) -> Any:
    """Return session options with logging off. `threads=0` uses ONNX Runtime's default."""
    runtime = import_onnxruntime()
    options = runtime.SessionOptions()
    options.log_severity_level = 4
    options.intra_op_num_threads = threads
    # Encoder and decoder have separate thread pools, and the idle one must not spin-wait.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    if not optimize:
        options.graph_optimization_level = runtime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return options


class OnnxEngine:
    """An .onnx or .ort graph on ONNX Runtime's CPU provider. `run` is thread-safe."""

    def __init__(
        self,
        model: Path | bytes,
        threads: int = 0,
        optimize: bool = True,
        dynamic_shapes: bool = False,
        like_sdk: bool = False,
    ) -> None:
        """`like_sdk` applies the memory-saving session options of Moonshine's SDK."""
        self.label = "the graph" if isinstance(model, bytes) else str(model)
        options = build_session_options(threads, optimize)
        # Memory patterns help only if input shapes repeat. Otherwise they grow the arena.
        options.enable_mem_pattern = not dynamic_shapes
        if like_sdk:
            options.enable_cpu_mem_arena = False
            options.add_session_config_entry("session.disable_prepacking", "1")
        try:
            self.session = import_onnxruntime().InferenceSession(
                model if isinstance(model, bytes) else str(model),
                options,
                providers=["CPUExecutionProvider"],
                enable_fallback=False,
            )
        except Exception as error:  # ONNX Runtime's errors have no narrower base class
            raise MoonshineError(
                f"ONNX Runtime cannot load {self.label} ({get_first_line(error)}). "
                "If the file is corrupt, export or download it again."
            ) from error
        self.inputs = [_to_tensor_spec(arg) for arg in self.session.get_inputs()]
        self.outputs = [_to_tensor_spec(arg) for arg in self.session.get_outputs()]
        self.optional_inputs = [arg.name for arg in self.session.get_overridable_initializers()]
        self._input_names = [spec.name for spec in self.inputs]
        self._output_names = [spec.name for spec in self.outputs]

    def run(self, feed: Tensors) -> dict[str, np.ndarray]:
        return dict(zip(self._output_names, self.fetch(self._output_names, feed), strict=True))

    def fetch(self, names: list[str], feed: Tensors) -> list[np.ndarray]:
        """Run the graph, and return the outputs in `names`, in that order."""
        try:
            inputs = {name: feed[name] for name in self._input_names}
            inputs |= {name: feed[name] for name in self.optional_inputs if name in feed}
            return self.session.run(names, inputs)
        except Exception as error:
            raise MoonshineError(
                f"ONNX Runtime failed while running {self.label} ({get_first_line(error)}). "
                "Check that all files in the directory come from one export."
            ) from error


def _to_tensor_spec(arg: Any) -> TensorSpec:
    dtype: str = arg.type.removeprefix("tensor(").removesuffix(")")
    dtype = {"float": "float32", "double": "float64"}.get(dtype, dtype)
    return TensorSpec(arg.name, dtype, tuple(arg.shape))
