"""Running a Moonshine encoder and its merged decoder."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ..decoding import AlignmentHeads, Decoded, DecodeRequest, Prediction, decode_batch_greedily
from ..errors import MoonshineError
from ..onnx_engine import OnnxEngine
from .layout import (
    ATTENTION_PREFIX,
    BRANCH_INPUT,
    FRAME_COUNTS_INPUT,
    LAYER_ATTENTION_PREFIX,
    get_attention_names,
)

# Padding to whole SIMD vectors keeps the summation order independent of the padding length.
_FRAME_MULTIPLE = 16


class GraphPair:
    """An encoder and a merged decoder, with or without attention masks and attention outputs."""

    def __init__(
        self, encoder: Path | bytes, decoder: Path | bytes, threads: int = 0, optimize: bool = True
    ) -> None:
        self.encoder = OnnxEngine(encoder, threads, optimize, dynamic_shapes=True)
        self.decoder = OnnxEngine(decoder, threads, optimize, dynamic_shapes=True)
        caches = [spec for spec in self.decoder.inputs if spec.name.startswith("past_key_values.")]
        if not caches or not all(isinstance(size, int) for size in caches[0].shape[1::2]):
            raise MoonshineError(
                f"{self.decoder.label} is not a merged Moonshine decoder: it has no KV cache "
                "with static head dimensions. Use a bundle from `moonshine-export attention`."
            )
        self.num_heads, self.head_size = caches[0].shape[1::2]
        self.caches = [spec.name for spec in caches]
        self.self_attention_caches = [name for name in self.caches if ".decoder." in name]
        self.num_layers = len(self.self_attention_caches) // 2
        self.takes_frame_counts = FRAME_COUNTS_INPUT in self.decoder.optional_inputs
        outputs = [spec.name for spec in self.decoder.outputs]
        has_layer_attention = f"{LAYER_ATTENTION_PREFIX}.0" in outputs
        prefix = LAYER_ATTENTION_PREFIX if has_layer_attention else ATTENTION_PREFIX
        # In layer order, regardless of the graph's output order.
        self.attention_outputs = [
            name for name in get_attention_names(self.num_layers, prefix) if name in outputs
        ]

    def get_dimensions(self) -> dict[str, Any]:
        """Return the config.json entries that the graphs determine."""
        dimensions = {
            "hidden_size": self.num_heads * self.head_size,
            "num_layers": self.num_layers,
            "num_heads": self.num_heads,
            "head_size": self.head_size,
            "takes_frame_counts": self.takes_frame_counts,
        }
        last_dimension = self.decoder.outputs[0].shape[-1:]
        if last_dimension and isinstance(last_dimension[0], int):
            dimensions["vocab_size"] = last_dimension[0]
        return dimensions

    def encode(self, audio: np.ndarray) -> np.ndarray:
        """Encode `audio` [batch, samples] to [batch, frames, hidden_size]."""
        feed = {"input_values": audio}
        if len(self.encoder.inputs) > 1:
            feed["attention_mask"] = np.ones(audio.shape, np.int64)
        return self.encoder.fetch([self.encoder.outputs[0].name], feed)[0]


class DecoderRun:
    """The decoder's KV cache state for one clip."""

    def __init__(
        self,
        pair: GraphPair,
        hidden: np.ndarray,
        sample_count: int,
        placeholder: tuple[int, int] | None = None,
    ) -> None:
        """`placeholder` is the (batch, length) of the dummy caches fed to the prefill."""
        self.pair = pair
        self._updated_caches = pair.caches
        batch, length = placeholder or (len(hidden), 0)
        empty = np.zeros((batch, pair.num_heads, length, pair.head_size), np.float32)
        self.feed: dict[str, np.ndarray] = dict.fromkeys(pair.caches, empty)
        self.feed |= {"encoder_hidden_states": hidden, BRANCH_INPUT: np.array([False])}
        if any(spec.name == "encoder_attention_mask" for spec in pair.decoder.inputs):
            # The mask is per sample. A per-frame mask works by accident, up to 148,350 samples.
            self.feed["encoder_attention_mask"] = np.ones((len(hidden), sample_count), np.int64)
        self._output_names = self._list_output_names()

    def step(self, tokens: Sequence[Sequence[int]]) -> tuple[np.ndarray, list[np.ndarray]]:
        """Return the logits and each layer's cross-attention for `tokens` [batch, count]."""
        self.feed["input_ids"] = np.array(tokens, np.int64)
        logits, *rest = self.pair.decoder.fetch(self._output_names, self.feed)
        self.feed.update(zip(self._updated_caches, rest, strict=False))
        attentions = rest[len(self._updated_caches) :]
        if self._updated_caches is not self.pair.self_attention_caches:
            # Only the prefill outputs the cross-attention KV cache.
            self._updated_caches = self.pair.self_attention_caches
            self._output_names = self._list_output_names()
            self.feed[BRANCH_INPUT] = np.array([True])
        return logits, attentions

    def _list_output_names(self) -> list[str]:
        present = [name.replace("past_key_values", "present") for name in self._updated_caches]
        return ["logits", *present, *self.pair.attention_outputs]


class BatchRun(DecoderRun):
    """The decoder's KV cache state for clips of different lengths. Results are batch-invariant."""

    def __init__(self, pair: GraphPair, clips: Sequence[np.ndarray]) -> None:
        """`clips` holds each clip's encoder output, [frames, hidden_size]."""
        self.frame_counts = np.array([len(clip) for clip in clips], np.int64)
        padded = [np.pad(clip, [(0, self._padded_length - len(clip)), (0, 0)]) for clip in clips]
        super().__init__(pair, np.stack(padded), sample_count=0)
        self.feed[FRAME_COUNTS_INPUT] = self.frame_counts

    def select_clips(self, indices: Sequence[int]) -> None:
        """Reduce the batch to the clips at `indices`."""
        self.feed[FRAME_COUNTS_INPUT] = self.frame_counts = self.frame_counts[list(indices)]
        hidden = self.feed["encoder_hidden_states"]
        self.feed["encoder_hidden_states"] = hidden[list(indices), : self._padded_length]
        for name in self.pair.self_attention_caches:
            self.feed[name] = self.feed[name][list(indices)]

    @property
    def _padded_length(self) -> int:
        return -(-int(self.frame_counts.max()) // _FRAME_MULTIPLE) * _FRAME_MULTIPLE


def decode_clips(
    pair: GraphPair,
    requests: Sequence[DecodeRequest],
    vocab_size: int,
    alignment_heads: AlignmentHeads,
) -> list[Decoded]:
    """Decode `requests` as one batch, pooling the attention over `alignment_heads`."""
    if not requests:
        return []
    run = BatchRun(pair, [pair.encode(request.samples[None])[0] for request in requests])

    def predict(tokens: list[int], active_indices: list[int]) -> Prediction:
        if len(active_indices) < len(run.frame_counts):
            run.select_clips(active_indices)
        logits, attentions = run.step([[token] for token in tokens])
        attention = np.concatenate(attentions, axis=1)[:, :, 0]
        rows = [
            alignment_heads.pool(row[:, :count])
            for row, count in zip(attention, run.frame_counts, strict=True)
        ]
        return Prediction.from_logits(logits[:, 0, :vocab_size], rows)

    return decode_batch_greedily(predict, requests)
