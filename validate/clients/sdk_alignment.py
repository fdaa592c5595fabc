"""A reimplementation of the word aligner in Moonshine's SDK, and of the attention map it reads.

The SDK averages all heads that a decoder returns, so the decoder can select the alignment heads.
"""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ...runtime.alignment.dtw import token_spans
from ...runtime.attention.layout import ATTENTION_PREFIX
from ...runtime.audio.samples import SAMPLE_RATE
from ...runtime.decoding import AlignmentHeads, Decoded
from ...runtime.text.tokens import Tokens
from ...runtime.text.words import group, split_words

# export/graphs/sdk_map.py explains both. They are duplicated so that a change there is caught.
_DROPPED_FRAMES = 2
_POWER = 0.25
_MAP_TOLERANCE = 1e-5


def compute_sdk_map(
    attention: np.ndarray, alignment_heads: AlignmentHeads, frame_seconds: float
) -> np.ndarray:
    """Reduce `attention` [tokens, heads, frames] to [tokens, frames + _DROPPED_FRAMES]."""
    mean = attention[:, list(alignment_heads.heads) or slice(None)].mean(axis=1)
    shift = alignment_heads.offset / frame_seconds
    integer, fraction = math.floor(shift), shift % 1
    margin = abs(integer) + _DROPPED_FRAMES + 1
    padded = np.pad(mean, [(0, 0), (margin, margin)])
    indices = margin + integer + np.arange(mean.shape[1] + _DROPPED_FRAMES)
    return (padded[:, indices] * (1 - fraction) + padded[:, indices + 1] * fraction) ** _POWER


def find_sdk_map_mismatch(
    actual: Sequence[np.ndarray],
    attention: np.ndarray,
    alignment_heads: AlignmentHeads,
    frame_seconds: float,
) -> str:
    """`actual` has one call's outputs for the SDK. `attention` is [tokens, heads, frames]."""
    expected = compute_sdk_map(attention, alignment_heads, frame_seconds)
    for layer, sdk_map in enumerate(actual):
        # Undo the power first, since it amplifies floating-point error near zero.
        if sdk_map.shape != (1, 1, *expected.shape) or not np.allclose(
            sdk_map ** (1 / _POWER), expected ** (1 / _POWER), atol=_MAP_TOLERANCE
        ):
            return f"{ATTENTION_PREFIX}.{layer} is not the alignment heads' map"
    return ""


def read_sdk_heads(runtime_config: dict[str, Any], config_path: Path) -> AlignmentHeads:
    config = runtime_config | {"alignment": runtime_config.get("client_alignment")}
    return AlignmentHeads.from_config(config, config_path)


class SdkAligner:
    """One decoded segment, aligned as the SDK would align it for a choice of alignment heads."""

    def __init__(
        self, tokenizer: Tokens, decoded: Decoded, samples: np.ndarray, frame_seconds: float
    ) -> None:
        self.words = split_words(tokenizer, decoded.tokens, per_character=False)
        self.attention = decoded.attention
        self._tokenizer = tokenizer
        self._tokens = decoded.tokens
        self._seconds = len(samples) / SAMPLE_RATE
        self._frame_seconds = frame_seconds

    def compute_word_times(self, alignment_heads: AlignmentHeads) -> np.ndarray:
        """Return each word's start and end in seconds, as [words, 2]."""
        # We pad a stream's last step, where the SDK drops its last chunk.
        frames = math.ceil(self._seconds / self._frame_seconds) - _DROPPED_FRAMES
        attention = np.stack(self.attention)[..., :frames]
        sdk_map = compute_sdk_map(attention, alignment_heads, self._frame_seconds)
        frame_seconds = self._seconds / sdk_map.shape[1]
        spans = token_spans(sdk_map, len(self._tokens), frame_seconds, "moonshine")
        words = group(self._tokenizer, self._tokens, spans)
        return np.array([word["timestamp"] for word in words])
