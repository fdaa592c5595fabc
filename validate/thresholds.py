"""The int8 error thresholds against PyTorch for each condition, and their metrics."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from ..catalog.validation_report import Metric
from .clips import CLEAN, LONG, USER_AUDIO
from .metrics import RelativeError, center_logits, compute_total_variation

ENCODER_ERROR = "encoder error"
LOGITS_ERROR = "logits error"
ATTENTION_ERROR = "attention error"
WORDS_DIFFERING = "words differing"
INT8_METRICS = (ENCODER_ERROR, LOGITS_ERROR, ATTENTION_ERROR)

# In the order of INT8_METRICS. docs/validation.md derives them from the real English weights.
_INT8_THRESHOLDS = {
    CLEAN: (0.09, 0.09, 0.10),
    "noise": (0.09, 0.09, 0.11),
    "reverberation": (0.09, 0.12, 0.11),
    "telephone": (0.09, 0.11, 0.11),
    "quiet with a click": (0.09, 0.09, 0.10),
    LONG: (0.09, 0.09, 0.13),
}
# User-supplied clips may be in any of those conditions.
_INT8_THRESHOLDS[USER_AUDIO] = tuple(map(max, *_INT8_THRESHOLDS.values(), strict=True))
# For third-party quantized graphs. These only separate an imprecise model from a broken one.
SOURCE_THRESHOLDS = {ENCODER_ERROR: 0.5, LOGITS_ERROR: 0.3, ATTENTION_ERROR: 0.3}


def tighten_thresholds(metrics: Iterable[Metric], source: Iterable[Metric]) -> list[Metric]:
    """Lower each threshold to the same metric of the quantized source graphs, if that is lower."""
    values = {metric.key: metric.value for metric in source}
    return [
        replace(metric, threshold=min(values.get(metric.key, np.inf), metric.threshold or np.inf))
        for metric in metrics
    ]


class ErrorAccumulator:
    """One graph's errors against PyTorch, by metric, condition and phase."""

    def __init__(self) -> None:
        self._relative: dict[tuple[str, str, str], dict[str, RelativeError]] = defaultdict(
            lambda: defaultdict(RelativeError)
        )
        self._attention: dict[tuple[str, str, str], list[list[float]]] = defaultdict(list)

    def add_encoded(
        self, actual: np.ndarray, expected: np.ndarray, condition: str, tensor: str = ""
    ) -> None:
        self._relative[ENCODER_ERROR, condition, ""][tensor].add(actual, expected)

    def add_logits(
        self, actual: np.ndarray, expected: np.ndarray, condition: str, phase: str = ""
    ) -> None:
        error = self._relative[LOGITS_ERROR, condition, phase][""]
        error.add(center_logits(actual), center_logits(expected))

    def add_attention(
        self, actual: Iterable, expected: Iterable, condition: str, phase: str = ""
    ) -> None:
        """`actual` and `expected` have one array for each layer."""
        distances = list(map(compute_total_variation, actual, expected, strict=True))
        self._attention[ATTENTION_ERROR, condition, phase].append(distances)

    def get_metrics(self) -> list[Metric]:
        """Return metrics with int8 thresholds. Each is the maximum over tensors or layers."""
        # A mean would let the other tensors or layers hide a faulty one.
        values = {key: max(map(float, errors.values())) for key, errors in self._relative.items()}
        values |= {key: float(np.mean(rows, axis=0).max()) for key, rows in self._attention.items()}
        metrics = []
        for (name, condition, phase), value in values.items():
            threshold = _INT8_THRESHOLDS[condition][INT8_METRICS.index(name)]
            metrics.append(Metric(name, value, threshold, condition, phase))
        return metrics
