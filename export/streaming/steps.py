"""The encoder step and the decoder step, with the tensors of each contract."""

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from ...runtime.streaming.contract import (
    DECODER,
    ENCODER,
    MAX_TOKENS,
    MEMORY_FRAMES,
    STEP_FRAMES,
    Contract,
    DecoderBucket,
)
from ...upstream.streaming_source import StreamingSource
from ...upstream.weights import compute_rope_frequencies, is_lm_head_tied
from .layers import (
    DecoderLayer,
    Embedding,
    EncoderLayer,
    Frontend,
    Linear,
    Norm,
    Weights,
    build_encoder_norm,
    build_less_than_mask,
    build_linear,
    make_constant,
    make_parameter,
    split_evenly,
    split_heads,
    to_additive_mask,
)


def build_steps(source: StreamingSource, contract: Contract) -> dict[str, nn.Module]:
    """Return the encoder step and the decoder step, which serves every decoder bucket."""
    encoder = (CachedEncoderStep if contract.is_fast else WindowEncoderStep)(source, contract)
    return {ENCODER: encoder.eval(), DECODER: DecoderStep(source, contract).eval()}


class EncoderStep(nn.Module):
    """The modules of both encoder steps: the frontend, the layers and the cross-attention KV."""

    def __init__(self, source: StreamingSource, contract: Contract) -> None:
        super().__init__()
        self.contract = contract
        self.windows = source.windows
        weights = Weights(source.model.state_dict(), "model.")
        encoder = weights / "encoder"
        decoder = weights / "decoder"
        head_size = source.model.config.encoder_config.head_dim
        self.frontend = Frontend(encoder / "embedder")
        self.layers = nn.ModuleList(
            EncoderLayer(encoder / "layers" / index, head_size)
            for index in range(len(self.windows))
        )
        self.norm = build_encoder_norm(encoder / "final_norm")
        self.positions = make_parameter(
            decoder["pos_emb.weight"][: MEMORY_FRAMES if contract.is_fast else None].clone()
        )
        is_projected = decoder.get("proj.weight") is not None
        self.adapter = build_linear(decoder / "proj") if is_projected else nn.Identity()
        names = (
            f"layers.{i}.encoder_attn.{part}_proj.weight"
            for part in "kv"
            for i in range(contract.num_layers)
        )
        self.cross = Linear(torch.cat([decoder[name] for name in names]))

    def compute_cross_kv(self, x: Tensor, position: Tensor) -> tuple[Tensor, ...]:
        """Return every decoder layer's keys and values for the frames from `position` on."""
        frames = (position.float() + _make_range(STEP_FRAMES)).clamp(0, len(self.positions) - 1)
        x = self.adapter(self.norm(x) + functional.embedding(frames.int(), self.positions))
        head_size = self.contract.head_size
        shape = (self.contract.num_layers, 1, -1, STEP_FRAMES, head_size)
        keys_and_values = split_evenly(split_heads(self.cross(x), head_size), 2)
        return tuple(part.reshape(shape) for part in keys_and_values)


def _make_range(length: int, start: int = 0) -> Tensor:
    return make_constant(range(start, start + length))


def build_window_mask(
    queries: range, keys: range, window: tuple[int, int], position: Tensor, length: Tensor
) -> Tensor:
    """`queries` and `keys` are relative to `position`. The diagonal is never masked.

    That keeps every softmax row non-empty.
    """
    distance = np.subtract.outer(queries, keys)
    in_window = make_constant((distance <= window[0]) & (distance >= -window[1]) & (distance != 0))
    frames = position.float() + _make_range(len(keys), keys.start)
    in_segment = build_less_than_mask(frames, length) * (frames + 1).clamp(0, 1)
    return to_additive_mask(in_window * in_segment + make_constant(distance == 0))


class WindowEncoderStep(EncoderStep):
    """anira's contract: recompute the layers on the receptive field of the 25 output frames."""

    def forward(
        self,
        audio: Tensor,
        buffer1: Tensor,
        buffer2: Tensor,
        features: Tensor,
        position: Tensor,
        length: Tensor,
    ) -> tuple[Tensor, ...]:
        new_features, buffer1, buffer2 = self.frontend(audio, buffer1, buffer2)
        x = all_features = torch.cat([features[0], new_features])
        context = self.contract.context
        frames = range(-context, len(all_features) - context)
        windows = sorted(set(self.windows))
        masks = {w: build_window_mask(frames, frames, w, position, length) for w in windows}
        for layer, window in zip(self.layers, self.windows, strict=True):
            x = layer(x, layer.project(x), 0, masks[window])  # type: ignore[operator]
        memory = self.compute_cross_kv(x[context : context + STEP_FRAMES], position)
        return *memory, buffer1, buffer2, all_features[None, STEP_FRAMES:]


class CachedEncoderStep(EncoderStep):
    """The fast contract: each layer processes each frame once, delayed by its right context."""

    def forward(
        self,
        audio: Tensor,
        buffer1: Tensor,
        buffer2: Tensor,
        projections: Tensor,
        pending: Tensor,
        position: Tensor,
        length: Tensor,
    ) -> tuple[Tensor, ...]:
        x, buffer1, buffer2 = self.frontend(audio, buffer1, buffer2)
        history = projections.shape[1]
        start = self.contract.lookahead
        next_projections, next_pending = [], []
        masks = {}
        for index, (layer, window) in enumerate(zip(self.layers, self.windows, strict=True)):
            # `x` holds 25 frames from `start`. This layer outputs 25 from `start - right`.
            right = window[1]
            qkv = torch.cat([projections[index], layer.project(x)])  # type: ignore[operator]
            next_projections.append(qkv[-history:])
            next_pending.append(x[-pending.shape[1] :])
            if right:
                x = torch.cat([pending[index, -right:], x[:-right]])
            if (start, window) not in masks:
                queries = range(start - right, start - right + STEP_FRAMES)
                keys = range(start - history, start + STEP_FRAMES)
                masks[start, window] = build_window_mask(queries, keys, window, position, length)
            x = layer(x, qkv, history - right, masks[start, window])
            start -= right
        states = (torch.stack(next_projections), torch.stack(next_pending))
        return *self.compute_cross_kv(x, position), buffer1, buffer2, *states


class DecoderStep(nn.Module):
    """Scores a block of tokens that starts at `position`. anira's block is one token."""

    def __init__(self, source: StreamingSource, contract: Contract) -> None:
        super().__init__()
        self.contract = contract
        weights = Weights(source.model.state_dict())
        decoder = weights / "model.decoder"
        head_size = contract.head_size
        self.layers = nn.ModuleList(
            DecoderLayer(decoder / "layers" / index, head_size)
            for index in range(contract.num_layers)
        )
        self.norm = Norm(decoder["norm.weight"])
        self.head = build_linear(weights / "proj_out")
        embedding = decoder["embed_tokens.weight"]
        self.embedding: nn.Module = Embedding(
            self.head.weight if is_lm_head_tied(weights.tensors) else make_parameter(embedding)
        )
        rotary = source.model.config.rope_parameters
        frequencies = compute_rope_frequencies(
            head_size, rotary.get("partial_rotary_factor", 1), rotary["rope_theta"]
        )
        tables = build_rope_tables(frequencies, head_size)
        self.cosines, self.sines, self.partner = map(make_parameter, tables)

    def forward(self, token: Tensor, position: Tensor, *rest: Tensor) -> tuple[Tensor, ...]:
        memory_length, caches = self.split_caches(rest)
        bucket = DecoderBucket(token.shape[1], caches[0][3].shape[1], caches[0][1].shape[1])
        positions = (position.float() + _make_range(bucket.block)).clamp(0, MAX_TOKENS - 1).int()
        rotary = [functional.embedding(positions, table) for table in (self.cosines, self.sines)]
        masks = [
            self.build_self_attention_mask(bucket, position),
            self.build_cross_attention_mask(bucket, memory_length),
        ]

        x = self.embedding(token[0])
        results = []
        for layer, cache in zip(self.layers, caches, strict=True):
            x, *result = layer(x, cache, [*rotary, self.partner], masks)
            results.append(result)
        keys, values, attention = zip(*results, strict=True)
        logits = self.head(self.norm(x))
        outputs = (logits, torch.stack(keys)[:, None], torch.stack(values)[:, None])
        return (*outputs, torch.stack(attention)) if self.contract.is_fast else outputs

    def split_caches(self, rest: tuple[Tensor, ...]) -> tuple[Tensor, list[list[Tensor]]]:
        layers = range(self.contract.num_layers)
        if self.contract.is_fast:
            return rest[0], [list(rest[1 + 4 * index :][:4]) for index in layers]
        k_self, v_self, k_cross, v_cross, memory_length = rest
        return memory_length, [
            [
                k_self[i, 0].transpose(1, 2),
                v_self[i, 0],
                k_cross[i, 0].transpose(1, 2),
                v_cross[i, 0],
            ]
            for i in layers
        ]

    def build_self_attention_mask(self, bucket: DecoderBucket, position: Tensor) -> Tensor:
        """The columns are the cache positions, then the block's tokens."""
        in_cache = build_less_than_mask(_make_range(bucket.capacity + bucket.block), position)
        is_cache = np.arange(bucket.capacity + bucket.block) < bucket.capacity
        is_causal = np.pad(np.tri(bucket.block), [(0, 0), (bucket.capacity, 0)])
        return to_additive_mask(in_cache * make_constant(is_cache) + make_constant(is_causal))

    def build_cross_attention_mask(self, bucket: DecoderBucket, memory_length: Tensor) -> Tensor:
        return to_additive_mask(build_less_than_mask(_make_range(bucket.frames), memory_length))


def build_rope_tables(frequencies: np.ndarray, head_size: int) -> list[Tensor]:
    """Return RoPE cos and sin by position, and the rotate-half matrix.

    Channels (2j, 2j + 1) form a pair. Channels beyond the rotary dimension have an angle of zero.
    """
    angles = np.outer(np.arange(MAX_TOKENS, dtype=np.float32), frequencies).repeat(2, axis=1)
    angles = np.pad(angles.astype(np.float64), [(0, 0), (0, head_size - angles.shape[1])])
    rotate_half = np.zeros((head_size, head_size))
    even = np.arange(0, 2 * len(frequencies), 2)
    rotate_half[even, even + 1] = -1
    rotate_half[even + 1, even] = 1
    return [make_constant(table) for table in (np.cos(angles), np.sin(angles), rotate_half)]
