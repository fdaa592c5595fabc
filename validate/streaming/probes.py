"""Targeted calls that locate a defect in a streaming graph."""

from collections.abc import Callable, Mapping

import numpy as np
import torch

from ...catalog.validation_report import Metric
from ...runtime.engine import Engine
from ...runtime.streaming.contract import (
    CONVOLUTION_HISTORY,
    SAMPLES_PER_ROW,
    Contract,
    DecoderBucket,
)
from ...runtime.streaming.sdk_contract import ADAPTER, CHUNK_SAMPLES, FRONTEND, SdkConfig
from ...runtime.streaming.sdk_model import SdkStream
from ...runtime.streaming.stream import Stream
from ...runtime.text.tokens import BOS_ID, EOS_ID
from ..metrics import ChannelErrors, center_logits, compute_relative_error
from ..pytorch_reference import EARLY_LAYERS, PyTorchReference

CHANNEL_ERROR = "worst channel's error"
TOKEN_ERROR = "worst token's error"
# A halved scale gives 0.5. docs/validation.md lists the quantization error on real weights.
PROBE_THRESHOLD = 0.3
_BLOCKS_PER_BATCH = 128
# Quantization keeps the relative error well below this. A dropped state exceeds it.
_STATE_TOLERANCE = 0.3
# The second chunk starts inside a row, so that the leftover samples must be carried over too.
_CHUNK_ENDS = (CHUNK_SAMPLES + 30, 2 * CHUNK_SAMPLES, 3 * CHUNK_SAMPLES)
_OFFSETS = (0, 7, 700)
_POSITION_COUNT = 5
_POSITION_TOLERANCE = 0.05
_FOLLOWING_TOKENS = 24
# Tokens of a block share activation scales, which couples them by about the quantization error.
_MAX_BLOCK_ERROR_RATIO = 3


def measure_channels(channels: Mapping[str, ChannelErrors]) -> list[Metric]:
    """Every call returns every lm_head output, and every channel of the keys and values."""
    worst = {tensor: errors.find_worst() for tensor, errors in channels.items()}
    return [
        Metric(CHANNEL_ERROR, error, PROBE_THRESHOLD, f"{tensor} {channel}")
        for tensor, (channel, error) in worst.items()
    ]


def measure_embedding(
    contract: Contract, bucket: DecoderBucket, engine: Engine, reference: PyTorchReference
) -> list[Metric]:
    """Feed every token once, and compare the V cache of the first EARLY_LAYERS layers."""
    stream = Stream(contract, {bucket.name: bucket}, lambda _: engine)
    stream.append_cross_kv(*reference.cross_kv)
    vocab_size = contract.vocab_size
    blocks = np.resize(np.arange(vocab_size), (-(-vocab_size // bucket.block), bucket.block))
    errors = []
    for start in range(0, len(blocks), _BLOCKS_PER_BATCH):
        batch = blocks[start : start + _BLOCKS_PER_BATCH]
        actual = []
        for block in batch:
            stream.score(block.tolist(), 0)
            values = stream.caches.read("self")[1][:EARLY_LAYERS, :, : bucket.block]
            actual.append(np.moveaxis(values, 2, 0).reshape(bucket.block, len(values), -1).copy())
        expected = reference.compute_early_values(batch)
        distances = np.linalg.norm(np.concatenate(actual) - expected, axis=-1)
        # With real weights, BOS has values near zero, so clamp each norm to at least the median.
        norms = np.linalg.norm(expected, axis=-1)
        norms = np.maximum(norms, np.median(norms, axis=0) + 1e-12)
        errors.append((distances / norms).max(axis=1))
    by_token = np.concatenate(errors)[:vocab_size]
    worst = by_token.argmax()
    return [Metric(TOKEN_ERROR, float(by_token.max()), PROBE_THRESHOLD, f"token {worst}")]


def find_frontend_error(
    config: SdkConfig, get_engine: Callable[[str], Engine], reference: PyTorchReference
) -> str:
    states = SdkStream(config, get_engine).states
    start = frames = 0
    for end in _CHUNK_ENDS:
        result = get_engine(FRONTEND).run(
            {"audio_chunk": reference.samples[None, start:end], **states}
        )
        states = {name: result[f"{name}_out"] for name in states}
        row_count, leftover = divmod(end, SAMPLES_PER_ROW)
        expected = {
            "sample_len": np.array([leftover]),
            "frame_count": np.array([row_count]),
            "sample_buffer": np.pad(
                reference.samples[end - leftover : end], (0, SAMPLES_PER_ROW - 1 - leftover)
            )[None],
            "conv1_buffer": reference.frontend["conv1"][:row_count][-CONVOLUTION_HISTORY:].T[None],
            "conv2_buffer": reference.frontend["conv2"][: row_count // 2][-CONVOLUTION_HISTORY:].T[
                None
            ],
        }
        for name, state in expected.items():
            tolerance = _STATE_TOLERANCE if "conv" in name else 0
            if compute_relative_error(states[name], state) > tolerance:
                return f"the frontend does not carry {name} over to its next call"
        features = result["features"][0, :, : config.d_model_frontend]
        # Only a chunk's first frame reads the earlier chunk.
        error = compute_relative_error(features[0], reference.frontend["features"][frames])
        if error > _STATE_TOLERANCE:
            prefix = "the frontend ignores its input states, or " if start else ""
            return f"{prefix}frame {frames} of the features is wrong"
        start, frames = end, frames + len(features)
    return ""


def find_position_error(
    config: SdkConfig, get_engine: Callable[[str], Engine], reference: PyTorchReference
) -> str:
    """With a zero encoder output, the memory is only the projected position embeddings."""
    decoder = reference.model.model.decoder
    zeros = np.zeros((1, _POSITION_COUNT, config.encoder_dim), np.float32)
    for offset in _OFFSETS:
        feed = {"encoded": zeros, "pos_offset": np.array([offset])}
        actual = get_engine(ADAPTER).run(feed)["memory"]
        error, *adjacent = (
            compute_relative_error(
                actual[0],
                decoder.proj(decoder.pos_emb(torch.arange(_POSITION_COUNT) + start)).numpy(),
            )
            for start in (offset, offset + 1, abs(offset - 1))
        )
        # Adjacent embeddings may be similar, so also fail if an adjacent offset fits better.
        if error > min(_POSITION_TOLERANCE, 2 * min(adjacent)):
            return f"at pos_offset {offset}, the adapter adds the wrong position embeddings"
    return ""


def find_causality_error(
    config: SdkConfig, get_engine: Callable[[str], Engine], reference: PyTorchReference
) -> str:
    """Later tokens in a block must not change the first token's logits."""
    stream = SdkStream(config, get_engine)
    stream.step(reference.samples)
    stream.flush()
    expected = center_logits(reference.score([BOS_ID], stream.memory_length).logits)
    following = np.random.default_rng(0).integers(EOS_ID + 1, config.vocab_size, _FOLLOWING_TOKENS)
    alone, in_block = (
        compute_relative_error(center_logits(stream.score([BOS_ID, *rest], 0)[0][:1]), expected)
        for rest in ([], following.tolist())
    )
    if in_block > _MAX_BLOCK_ERROR_RATIO * alone + 0.01:
        return (
            f"a block is not masked causally: its first token has error {in_block:.2g}, "
            f"and {alone:.2g} alone"
        )
    return ""
