"""Error metrics between actual and expected tensors."""

import math
from collections.abc import Iterable

import numpy as np

from ..runtime.text.tokens import EOS_ID

# Appended to a clip's tokens, so that prefill and decode steps both run even if it has none.
TRAILING_TOKENS = [EOS_ID + 1, EOS_ID + 2]


def compute_max_error(actual: np.ndarray, expected: np.ndarray) -> float:
    """Return max |actual - expected| / (1 + max |expected|), or inf for a wrong shape or NaN."""
    if actual.shape != expected.shape:
        return math.inf
    error = float(np.abs(actual - expected).max(initial=0) / (1 + np.abs(expected).max(initial=0)))
    return math.inf if math.isnan(error) else error


class RelativeError:
    """The L2 norm of `actual - expected` over that of `expected`, across all added pairs."""

    def __init__(self, pairs: Iterable[tuple[np.ndarray, np.ndarray]] = ()) -> None:
        self._error_energy = self._energy = 0.0
        for actual, expected in pairs:
            self.add(actual, expected)

    def add(self, actual: np.ndarray, expected: np.ndarray) -> None:
        if actual.shape == expected.shape:
            self._error_energy += float(np.square(actual - expected).sum(dtype=float))
        else:
            self._error_energy = math.inf
        self._energy += float(np.square(expected).sum(dtype=float))

    def __float__(self) -> float:
        error = math.sqrt(self._error_energy / max(self._energy, 1e-30))
        return math.inf if math.isnan(error) else error


class ChannelErrors:
    """The relative L2 error of each channel of a tensor, across all added rows."""

    # This fraction of the mean energy is added to the denominator, for near-zero channels.
    _ENERGY_FLOOR = 0.01

    def __init__(self) -> None:
        self._error_energy = np.zeros(1)
        self._energy = np.zeros(1)

    def add(self, actual: np.ndarray, expected: np.ndarray) -> None:
        """`actual` and `expected` are [rows, channels]."""
        self._error_energy = self._error_energy + np.square(actual - expected).sum(axis=0)
        self._energy = self._energy + np.square(expected).sum(axis=0)

    def find_worst(self) -> tuple[int, float]:
        """Return the index and the error of the channel with the largest error."""
        energy = self._energy + self._ENERGY_FLOOR * self._energy.mean()
        errors = np.sqrt(self._error_energy / (energy + 1e-30))
        return int(errors.argmax()), float(errors.max())


def compute_relative_error(actual: np.ndarray, expected: np.ndarray) -> float:
    return float(RelativeError([(actual, expected)]))


def center_logits(logits: np.ndarray) -> np.ndarray:
    """Subtract each position's mean logit, to which softmax is invariant."""
    return logits - logits.mean(axis=-1, keepdims=True)


def compute_total_variation(actual: np.ndarray, expected: np.ndarray) -> float:
    """Return the total variation distance along the last axis, averaged over the other axes."""
    if actual.shape != expected.shape:
        return math.inf
    return float(np.abs(actual - expected).sum(axis=-1).mean() / 2)


def is_distribution(attention: np.ndarray) -> bool:
    return bool(np.allclose(attention.sum(axis=-1), 1, atol=1e-2) and attention.min(initial=0) >= 0)
