"""Probes of a decoder's attention outputs and of its batch invariance."""

from collections.abc import Sequence

import numpy as np

from ...runtime.attention.graph_pair import BatchRun, GraphPair
from ...runtime.attention.layout import ATTENTION_PREFIX
from ..clips import CLEAN
from ..metrics import compute_total_variation, is_distribution
from ..thresholds import ErrorAccumulator
from .reference import Trace

# Attention weights can be similar, so a swap needs a distance smaller by this ratio and margin.
_SWAP_RATIO = 2.0
_SWAP_MARGIN = 0.05


def find_malformed_attention(trace: Trace, num_heads: int) -> str:
    shape = (num_heads, len(trace.tokens), trace.hidden.shape[1])
    for layer, attention in enumerate(trace.attention):
        if attention.shape != shape or not is_distribution(attention):
            return f"{ATTENTION_PREFIX}.{layer} is not attention over the encoder's frames"
    return ""


def find_swapped_layer(actual: Sequence[np.ndarray], expected: Sequence[np.ndarray]) -> str:
    if swap := _find_swap(actual, expected):
        return f"{ATTENTION_PREFIX}.{swap[0]} matches layer {swap[1]}"
    return ""


def find_swapped_head(actual: Sequence[np.ndarray], expected: Sequence[np.ndarray]) -> str:
    if swap := _find_swap(list(np.concatenate(actual)), list(np.concatenate(expected))):
        (layer, head), (other_layer, other_head) = (divmod(i, len(actual[0])) for i in swap)
        name = f"{ATTENTION_PREFIX}.{layer}"
        return f"{name}, head {head}, matches layer {other_layer}, head {other_head}"
    return ""


def _find_swap(
    actual: Sequence[np.ndarray], expected: Sequence[np.ndarray]
) -> tuple[int, int] | None:
    """Return the first (i, j) where `actual[i]` is much nearer `expected[j]` than `expected[i]`."""
    for index, attention in enumerate(actual):
        distances = [compute_total_variation(attention, other) for other in expected]
        nearest = int(np.argmin(distances))
        if distances[index] > _SWAP_RATIO * distances[nearest] + _SWAP_MARGIN:
            return index, nearest
    return None


def find_batch_dependence(pair: GraphPair, unbatched: Trace) -> str:
    """`unbatched` is the decoder's trace of a single clip, without frame counts."""
    clip = unbatched.hidden[0]
    longer = np.concatenate([clip[::-1], clip])
    logits, attention = _run_batched(pair, unbatched, longer, unbatched.tokens[::-1])
    if not np.array_equal(logits, _run_batched(pair, unbatched, -3 * longer, unbatched.tokens)[0]):
        return "a clip's logits depend on the other clip in its batch"
    if any(layer[..., len(clip) :].any() for layer in attention):
        return "a clip attends to the padding after its frames"
    errors = ErrorAccumulator()
    errors.add_logits(logits, unbatched.logits, CLEAN)
    errors.add_attention(
        [layer[..., : len(clip)] for layer in attention], unbatched.attention, CLEAN
    )
    for metric in (metric for metric in errors.get_metrics() if metric.is_failed):
        return f"batched with a longer clip, the {metric.key} is {metric.value:.2g} vs. unbatched"
    return ""


def _run_batched(
    pair: GraphPair, trace: Trace, other_hidden: np.ndarray, other_tokens: list[int]
) -> tuple[np.ndarray, list[np.ndarray]]:
    """Teacher-force `trace` in a batch with `other_hidden`. Return its logits and attention."""
    run = BatchRun(pair, [other_hidden, trace.hidden[0]])
    steps = [run.step([[a], [b]]) for a, b in zip(other_tokens, trace.tokens, strict=True)]
    layers = zip(*(attention for _, attention in steps), strict=True)
    logits = np.concatenate([logits[1] for logits, _ in steps])
    return logits, [np.concatenate(layer, axis=2)[1] for layer in layers]
