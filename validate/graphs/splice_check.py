"""Verification of a spliced decoder against the original file."""

from pathlib import Path

import numpy as np
import onnx_ir as ir

from ...runtime.attention.layout import ATTENTION_PREFIX, BRANCH_INPUT
from ...runtime.errors import MoonshineError
from ...runtime.onnx_engine import OnnxEngine
from ..metrics import is_distribution

ENCODER_FRAMES = 11
PAST_TOKENS = 3
_SAMPLE_COUNT = 16000


class SpliceCheck:
    """Stores only sample inputs, so that one copy of the weights is in memory at a time."""

    def __init__(self, original: Path, model: ir.Model) -> None:
        self.original = original
        self.frames = get_encoder_length(model)
        self.calls = {
            "with caches" if cached else "without caches": [
                build_sample_feed(model, cached, seed) for seed in (0, 1)
            ]
            for cached in list_branch_settings(model)
        }

    def find_error(self, spliced: Path) -> str:
        """Return the first mismatch between `spliced` and the original, or ""."""
        expected = self._run_calls(self.original)
        actual = self._run_calls(spliced)
        for call, (outputs, reseeded) in actual.items():
            old = expected[call][0]
            if list(outputs)[: len(old)] != list(old):
                return "the original outputs changed their names or order"
            for name, tensor in outputs.items():
                if name in old and not np.array_equal(tensor, old[name], equal_nan=True):
                    return f"{name} is no longer bit-identical ({call})"
                if not name.startswith(ATTENTION_PREFIX):
                    continue
                if tensor.shape[-1:] != (self.frames,):
                    return f"{name} does not have the encoder's length ({call})"
                if not is_distribution(tensor):
                    return f"{name} does not sum to 1 ({call})"
                if np.array_equal(tensor, reseeded[name]):
                    return f"{name} does not change with the encoder's output ({call})"
        return ""

    def _run_calls(self, path: Path) -> dict[str, list[dict[str, np.ndarray]]]:
        engine = OnnxEngine(path, optimize=False)
        return {call: [engine.run(feed) for feed in feeds] for call, feeds in self.calls.items()}


def is_encoder_input(name: str) -> bool:
    return ("encoder" in name or "cross" in name or "memory" in name) and "mask" not in name


def list_branch_settings(model: ir.Model) -> list[bool]:
    """Return the values of `cached` (whether the KV cache is used) that the graph supports."""
    names = [f"{value.name}" for value in model.graph.inputs]
    return [False, True] if BRANCH_INPUT in names else [any("past" in name for name in names)]


def build_sample_feed(
    model: ir.Model, cached: bool, encoder_seed: int = 0
) -> dict[str, np.ndarray]:
    """Return one token's inputs. Only the encoder's outputs depend on `encoder_seed`."""
    inputs = [value for value in model.graph.inputs if not value.is_initializer()]
    frames = get_encoder_length(model)
    feed = {}
    for index, value in enumerate(inputs):
        name = f"{value.name}"
        if value.dtype is None or value.shape is None:
            raise MoonshineError(f"The input {name} has no type or shape. Export the graph again.")
        rank = value.shape.rank()
        shape = [
            size if isinstance(size, int) else _resolve_dim(name, axis, rank, cached, frames)
            for axis, size in enumerate(value.shape)
        ]
        dtype = value.dtype.numpy()
        if dtype.kind == "f":
            rng = np.random.default_rng([index, encoder_seed if is_encoder_input(name) else 0])
            feed[name] = (0.3 * rng.standard_normal(shape)).astype(dtype)
        elif name == BRANCH_INPUT:
            feed[name] = np.full(shape, cached)
        elif "position" in name or "offset" in name:
            feed[name] = np.full(shape, PAST_TOKENS * cached, dtype)
        else:
            feed[name] = np.full(shape, frames if "length" in name else 1, dtype)
    return feed


def get_encoder_length(model: ir.Model) -> int:
    """Return the encoder's sequence length if it is static, or else ENCODER_FRAMES."""
    for value in model.graph.inputs:
        shape = list(value.shape or ())
        is_sequence = is_encoder_input(f"{value.name}") and len(shape) > 2
        if is_sequence and isinstance(length := shape[-2], int):
            return length
    return ENCODER_FRAMES


def _resolve_dim(name: str, axis: int, rank: int, cached: bool, frames: int) -> int:
    if axis == 0:
        return 1
    if name == "input_values":
        return _SAMPLE_COUNT
    if "encoder" in name and "mask" in name:
        return frames
    if "mask" in name:
        return 1 + PAST_TOKENS * cached
    if rank == 4:
        return cached * (frames if is_encoder_input(name) else PAST_TOKENS)
    return frames if is_encoder_input(name) or "feature" in name else 1
