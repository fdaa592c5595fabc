"""Comparison of every weight in a saved graph with the checkpoint's.

Tensors are matched by value, so their names, fusion, padding and tiling do not matter. A tensor
that matches no weight is a mismatch, so no layout can bypass the check.
"""

import hashlib
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from ...graph.dataflow import get_constant, list_constants
from ...graph.ort_file import load_graph
from .expected import ExpectedWeights, Weight
from .stored import StoredWeight, read_embedding, read_stored_weights

_SAMPLED_COLUMNS = 16
# The export's float32 arithmetic differs from ours by less than this relative tolerance.
_RELATIVE_TOLERANCE = 1e-4
_EPSILON = 1e-12


@dataclass(frozen=True)
class _Match:
    weight: Weight | None
    error: str = ""


def find_weight_mismatch(path: Path, expected: ExpectedWeights) -> str:
    """Return the first weight that is wrong or missing in the graph at `path`, or ""."""
    model = load_graph(path)
    embedding = None if expected.embedding is None else read_embedding(model)
    matches = [
        match
        for stored in read_stored_weights(model, embedding)
        for match in _match_weights(stored, expected.weights)
        # An unmatched scalar may be a constant such as an epsilon.
        if stored.values.size > 1 or not match.error
    ]
    verified = {name for m in matches if m.weight and not m.error for name in m.weight.names}
    missing = [w.name for w in expected.weights if w.name not in verified and w.is_required]
    mismatches = [m for m in matches if m.error]
    # A completely wrong tensor matches an arbitrary weight, so prefer the missing weight's name.
    likely = [m for m in mismatches if m.weight and m.weight.name in missing]
    if likely or (mismatches and not missing):
        return f"{path.name}: {(likely or mismatches)[0].error}"
    if missing:
        return f"{path.name}: {missing[0]} is not among the stored weights"
    if embedding and expected.embedding is not None:
        error = _find_embedding_mismatch(embedding.rows, expected.embedding, embedding.is_quantized)
        return error and f"{path.name}: {error}"
    return ""


def _match_weights(stored: StoredWeight, weights: list[Weight]) -> Iterator[_Match]:
    """Match `stored` from left to right: it may fuse several `weights` along its output axis."""
    in_features, out_features = stored.values.shape
    variants = [
        variant
        for weight in weights
        for variant in weight.iter_variants(with_norm=stored.includes_norm)
        if len(variant.values) == in_features
    ]
    start = 0
    while start < out_features and (start == 0 or stored.values[:, start:].any()):
        candidates = [
            variant for variant in variants if variant.values.shape[1] <= out_features - start
        ]
        distances = [_compute_distance(stored, start, variant) for variant in candidates]
        if not candidates:
            yield _Match(None, f"{stored.name} matches no weight of the checkpoint")
            return
        # Equal weights may be deduplicated, so every candidate at the minimum distance matches.
        nearest = [w for w, d in zip(candidates, distances, strict=True) if not d > min(distances)]
        matches = [
            _Match(variant, _find_value_mismatch(stored, start, variant)) for variant in nearest
        ]
        yield from matches
        if all(match.error for match in matches):
            return
        start += nearest[0].values.shape[1]


def _compute_distance(stored: StoredWeight, start: int, weight: Weight) -> float:
    columns = np.linspace(0, weight.values.shape[1] - 1, _SAMPLED_COLUMNS).astype(int)
    actual = stored.values[:, start + columns] * stored.input_scales[:, None]
    expected = weight.get_columns(columns)
    return float(np.abs(actual - expected).sum() / (np.abs(expected).sum() + _EPSILON))


def _find_value_mismatch(stored: StoredWeight, start: int, weight: Weight) -> str:
    columns = slice(start, start + weight.values.shape[1])
    expected = weight.get_columns(slice(None))
    tolerance = np.outer(np.abs(stored.input_scales), stored.scales[columns] * (0.5 + 1e-3))
    tolerance += _RELATIVE_TOLERANCE * np.abs(expected) + _EPSILON + weight.tolerance
    actual = stored.values[:, columns] * stored.input_scales[:, None]
    is_mismatch = ~(np.abs(actual - expected) <= tolerance)
    if not is_mismatch.any():
        return ""
    row, column = np.unravel_index(is_mismatch.argmax(), is_mismatch.shape)
    location = f"input {row} of output {column}" if len(is_mismatch) > 1 else f"value {column}"
    return (
        f"{' or '.join(weight.names)} differs from the checkpoint's beyond quantization error "
        f"in {is_mismatch.sum()} elements, first at {location}"
    )


def _find_embedding_mismatch(actual: np.ndarray, expected: np.ndarray, is_quantized: bool) -> str:
    """The scales are unknown, so each row's tolerance is its largest possible int8 scale."""
    if actual.shape != expected.shape:
        return f"the embedding has shape {list(actual.shape)}, expected {list(expected.shape)}"
    tolerance = _RELATIVE_TOLERANCE * np.abs(expected) + _EPSILON
    if is_quantized:
        # An export may first equalize the channels by their RMS.
        channel_rms = np.sqrt(np.square(expected).mean(axis=0)) + _EPSILON
        for scales in (np.ones_like(channel_rms), channel_rms):
            absmax = np.abs(expected / scales).max(axis=1)
            tolerance = np.maximum(tolerance, np.outer(1.01 * absmax / 127, scales))
    token_ids = np.flatnonzero(~(np.abs(actual - expected) <= tolerance).all(axis=1))
    if not len(token_ids):
        return ""
    return (
        f"the embedding differs from the checkpoint's beyond quantization error "
        f"in {len(token_ids)} rows, first for token {token_ids[0]}"
    )


def hash_tensors(path: Path) -> dict[str, set[bytes]]:
    """Return the SHA-256 digests of the constants by name. Two If branches may reuse a name."""
    digests = defaultdict(set)
    for value in list_constants(load_graph(path)):
        if (array := get_constant(value)) is not None:
            content = f"{array.dtype} {array.shape}".encode() + array.tobytes()
            digests[f"{value.name}"].add(hashlib.sha256(content).digest())
    return dict(digests)


def find_changed_tensor(path: Path, source: dict[str, set[bytes]]) -> str:
    """Return the first tensor not in `source`, or "". A renamed copy matches by its digest."""
    all_digests = set().union(*source.values())
    for name, digests in hash_tensors(path).items():
        if not digests <= source.get(name, all_digests):
            return f"{path.name}: {name} differs from the source graph's"
    return ""
