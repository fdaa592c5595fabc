"""Quantize weights to 8 bits so that every CPU computes the same integer sums."""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from ..runtime.engine import Precision

# Without VNNI, x86 sums each adjacent pair of uint8 x int8 terms in a saturating int16.
# 255 x 128 fits, so a pair of weights may sum to 128, and rounding can add 1 to that sum.
MAX_PAIR_SUM = 127
INT8_MAX = 127
# Channel equalization costs a Mul node unless it folds into a layer norm's scale. The node is added
# only if the weight RMS of some input channel is this many times smaller than the median.
_OUTLIER_RATIO = 8

PrecisionMap = dict[str, Precision]


@dataclass(frozen=True)
class QuantizationConfig:
    """A weight is "int8" unless `precisions` names it. `embedding` names an untied embedding.

    Matmuls whose names end in one of `equalized` always get channel equalization. Without
    `avoid_saturation` the weights have all 8 bits, and must then be stored as uint8.
    """

    precisions: PrecisionMap = field(default_factory=dict)
    embedding: str = ""
    equalized: tuple[str, ...] = ()
    avoid_saturation: bool = True

    def get_precision(self, name: str) -> Precision:
        return self.precisions.get(name, "int8")

    def is_per_token(self, name: str) -> bool:
        return self.get_precision(name) == "int8-rows"

    def select_equalization(
        self, name: str, weight: np.ndarray, can_fold: bool = False, follows_gelu: bool = False
    ) -> np.ndarray | None:
        """Return the equalization scales of `weight` [in_features, out_features], or None to skip.

        `can_fold` means that the scales can be folded into a layer norm's scale at no cost.
        """
        scales = compute_equalization_scales(weight)
        # After a GELU, channels with small weights have small activations, so equalization hurts.
        can_help = not (follows_gelu or self.is_per_token(name))
        has_outliers = can_help and scales.min() < 1 / _OUTLIER_RATIO
        return scales if can_fold or has_outliers or name.endswith(self.equalized) else None

    def quantize_weight(
        self, weight: np.ndarray, equalization: np.ndarray | None
    ) -> tuple[np.ndarray, np.ndarray]:
        equalized = weight if equalization is None else weight / equalization[:, None]
        return quantize_columns(equalized, self.avoid_saturation)

    def simulate(
        self, name: str, weight: np.ndarray, equalization: np.ndarray | None
    ) -> Callable[[np.ndarray], np.ndarray]:
        """Return the fake-quantized matmul, as ONNX Runtime computes it, without its bias."""
        dequantized = np.multiply(*self.quantize_weight(weight, equalization))
        scales, per_token = 1 if equalization is None else equalization, self.is_per_token(name)
        return lambda x: fake_quantize_activations(x * scales, per_token) @ dequantized


def quantize_columns(
    weight: np.ndarray, avoid_saturation: bool = True
) -> tuple[np.ndarray, np.ndarray]:
    """Return int8 values and one float32 scale per column of `weight` [in_features, out_features].

    `avoid_saturation` bounds the sums of adjacent rows, which keeps most of the eighth bit that the
    usual fix, a range of ±63, loses. Weights that will be converted to uint8 do not need it.
    """
    paired_rows = len(weight) // 2 * 2
    pair_absmax = np.abs(weight[0:paired_rows:2] + weight[1:paired_rows:2]).max(axis=0, initial=0)
    scale = np.maximum(
        np.abs(weight).max(axis=0) / INT8_MAX, avoid_saturation * pair_absmax / MAX_PAIR_SUM
    )
    scale = np.where(scale > np.finfo(np.float32).tiny, scale, 1).astype(np.float32)
    return np.rint(weight / scale).astype(np.int8), scale


def compute_equalization_scales(weight: np.ndarray) -> np.ndarray:
    """Return the RMS of each row of `weight` [in_features, out_features], divided by the median.

    Multiplying the input by these scales and dividing `weight` by them equalizes both, as training
    gives large channels small weights. It uses no calibration data, so it is machine-independent.
    """
    rms = np.sqrt(np.square(weight, dtype=np.float64).mean(axis=1))
    median = np.median(rms)
    if not median:
        return np.ones(len(weight), np.float32)
    # The cast to float16 discards the low bits, which depend on the summation order.
    return np.clip(rms / median, 2**-14, 2**14).astype(np.float16).astype(np.float32)


def fake_quantize_activations(x: np.ndarray, per_token: bool) -> np.ndarray:
    """Return `x` quantized to 8 bits and dequantized, with a per-tensor or `per_token` scale."""
    absmax = np.abs(x).max(axis=-1, keepdims=True) + 1e-12 if per_token else 1
    scale = np.ptp(np.append(x / absmax, 0)) / 255 + 1e-30
    return (np.rint(x / absmax / scale) * scale * absmax).astype(np.float32)


def compute_quantization_error(actual: np.ndarray, expected: np.ndarray) -> float:
    """Return the mean relative L2 error per column, so that outlier columns do not dominate."""
    error_norms = np.linalg.norm((actual - expected).reshape(-1, expected.shape[-1]), axis=0)
    norms = np.linalg.norm(expected.reshape(-1, expected.shape[-1]), axis=0)
    return float(np.mean(error_norms / (norms + 1e-12)))
