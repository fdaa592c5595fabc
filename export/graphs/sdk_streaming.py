"""The SDK's five graphs in float, built from the layers of the fast bundle.

Every matmul that the memory depends on is named "encoder.…", so the float fallback tries it first.
"""

from collections.abc import Sequence
from functools import partial

import numpy as np
import onnx_ir as ir

from ...graph.builder import SLICE_END, make_value
from ...runtime.streaming.contract import CONVOLUTION_HISTORY, SAMPLES_PER_ROW
from ...runtime.streaming.sdk_contract import (
    ADAPTER,
    CONTEXT_PER_LAYER,
    CROSS_KV,
    DECODER,
    ENCODER,
    FRONTEND,
)
from ...upstream.streaming_source import StreamingSource
from ...upstream.weights import ModelDimensions
from ..streaming.layers import MASKED
from .encoder import build_convolution, build_encoder_layer_tail
from .layers import (
    GraphContext,
    build_cross_attention,
    build_decoder_layer,
    build_embedding,
    build_lm_head,
    build_self_attention,
)

_FLOAT = int(ir.DataType.FLOAT)
_INT64 = int(ir.DataType.INT64)


def build_sdk_graphs(source: StreamingSource) -> dict[str, ir.Model]:
    weights = {name: tensor.numpy() for name, tensor in source.model.state_dict().items()}
    # The checkpoint stores each encoder norm's scale minus 1.
    for name in [name for name in weights if name.endswith(".gamma")]:
        weights[name.removesuffix("gamma") + "weight"] = weights[name] + 1
    builders = {
        FRONTEND: ("encoder", _build_frontend),
        ENCODER: ("encoder", partial(_build_encoder, windows=source.windows)),
        ADAPTER: ("decoder", _build_adapter),
        CROSS_KV: ("decoder", _build_cross_kv),
        DECODER: ("decoder", _build_decoder),
    }
    models = {}
    for graph, (inputs, outputs) in source.build_sdk_config().get_signatures().items():
        component, build = builders[graph]
        values = [make_value(spec.name, _to_data_type(spec.dtype), spec.shape) for spec in inputs]
        ctx = GraphContext(component, _get_dimensions(source), weights, values)
        for spec, value in zip(outputs, build(ctx, *values), strict=True):
            value.name, value.dtype = spec.name, _to_data_type(spec.dtype)
            value.shape = ir.Shape(spec.shape)
            ctx.graph.outputs.append(value)
        models[graph] = ctx.model
    return models


def _to_data_type(name: str) -> ir.DataType:
    return ir.DataType.from_numpy(np.dtype(name))


def _get_dimensions(source: StreamingSource) -> ModelDimensions:
    config = source.model.config
    return ModelDimensions(
        hidden_size=config.num_attention_heads * config.head_dim,
        vocab_size=config.vocab_size,
        encoder_layers=config.encoder_config.num_hidden_layers,
        encoder_heads=config.encoder_config.num_attention_heads,
        num_layers=config.num_hidden_layers,
        num_heads=config.num_attention_heads,
        rotary_factor=config.rope_parameters.get("partial_rotary_factor", 1.0),
        rope_theta=config.rope_parameters["rope_theta"],
    )


def _build_frontend(
    ctx: GraphContext,
    audio: ir.Value,
    pending: ir.Value,
    pending_count: ir.Value,
    buffer1: ir.Value,
    buffer2: ir.Value,
    row_offset: ir.Value,
) -> list[ir.Value]:
    """The features have an extra column, which tells the encoder their position in the segment."""
    op = ctx.op
    audio = op.Concat(op.Slice(pending, [0], pending_count, [1]), audio, axis=1)
    sample_count = op.Shape(audio, start=1)
    row_count = op.Div(sample_count, SAMPLES_PER_ROW)
    used_count = op.Mul(row_count, SAMPLES_PER_ROW)
    remainder = op.Pad(
        op.Slice(audio, used_count, sample_count, [1]), [0, 0, 0, SAMPLES_PER_ROW - 1]
    )

    x = op.Reshape(op.Slice(audio, [0], used_count, [1]), [1, -1, SAMPLES_PER_ROW])
    x = op.LayerNormalization(x, np.ones(SAMPLES_PER_ROW, np.float32), epsilon=1e-6)
    x = op.Asinh(op.Mul(x, np.exp(ctx.get_weight("embedder.comp.log_k").reshape(1))))
    x = op.QuickGelu(ctx.add_linear(x, "embedder.linear"), alpha=1.0)
    x, buffer1 = _convolve_causally(ctx, x, "embedder.conv1", buffer1)
    x, buffer2 = _convolve_causally(ctx, op.QuickGelu(x, alpha=1.0), "embedder.conv2", buffer2)

    # The encoder only tests whether a position is 0, which is true for a segment's first frame.
    positions = op.Add(op.Range(0, ctx.add_dimension(x, 1), 1), row_offset)
    features = op.Concat(x, op.Unsqueeze(op.Cast(positions, to=_FLOAT), [0, 2]), axis=2)
    pending = op.Slice(remainder, [0], [SAMPLES_PER_ROW - 1], [1])
    return [
        features,
        pending,
        op.Sub(sample_count, used_count),
        buffer1,
        buffer2,
        op.Add(row_offset, row_count),
    ]


def _convolve_causally(
    ctx: GraphContext, x: ir.Value, name: str, buffer: ir.Value
) -> tuple[ir.Value, ir.Value]:
    op = ctx.op
    x = op.Concat(op.Transpose(buffer, perm=[0, 2, 1]), x, axis=1)
    history = op.Transpose(op.Slice(x, [-CONVOLUTION_HISTORY], [SLICE_END], [1]), perm=[0, 2, 1])
    kernel = ctx.get_weight(f"{name}.weight").transpose(2, 1, 0)
    x = build_convolution(ctx, x, name, kernel, stride=2)
    return op.Add(x, ctx.get_weight(f"{name}.bias")), history


def _build_encoder(
    ctx: GraphContext, features: ir.Value, windows: Sequence[tuple[int, int]]
) -> list[ir.Value]:
    """After a segment's start, the SDK sends 16 frames of left context per layer.

    It ignores their outputs, so each layer drops the frames that no later layer attends to, and the
    output has zeros for them.
    """
    op = ctx.op
    hidden_states = op.Slice(features, [0], [-1], [2])
    first_position = op.Reshape(op.Slice(features, [0, -1], [1, SLICE_END], [1, 2]), [1])
    has_context = op.Cast(op.Sign(first_position), to=_INT64)
    frames = op.Range(0, ctx.add_dimension(hidden_states, 1), 1)
    distances = op.Cast(op.Sub(op.Unsqueeze(frames, [0, 1, 3]), frames), to=_FLOAT)
    masks = {window: _build_window_mask(ctx, distances, window) for window in sorted(set(windows))}

    dropped = op.add_constant([0])
    for index, window in enumerate(windows):
        layer = f"layers.{index}"
        context_needed = sum(left for left, _ in windows[index + 1 :])
        start = op.Mul(has_context, CONTEXT_PER_LAYER * len(windows) - context_needed)
        x = ctx.add_layer_norm(hidden_states, f"{layer}.input_layernorm")
        queries, keys, values = (ctx.add_linear(x, f"{layer}.self_attn.{p}_proj") for p in "qkv")
        skipped = op.Sub(start, dropped)
        hidden_states = op.Slice(hidden_states, skipped, [SLICE_END], [1])
        queries = op.Slice(queries, skipped, [SLICE_END], [1])
        mask = op.Slice(masks[window], op.Concat(start, dropped, axis=0), [SLICE_END] * 2, [2, 3])
        num_heads = ctx.dimensions.encoder_heads
        x = op.MultiHeadAttention(queries, keys, values, None, None, mask, num_heads=num_heads)
        hidden_states = build_encoder_layer_tail(ctx, layer, hidden_states, x)
        dropped = start
    padding = op.Concat([0], dropped, [0, 0, 0, 1], axis=0)
    return [op.Pad(ctx.add_layer_norm(hidden_states, "final_norm"), padding)]


def _build_window_mask(ctx: GraphContext, distances: ir.Value, window: tuple[int, int]) -> ir.Value:
    op = ctx.op
    left, right = window
    excess = op.Max(op.Sub(distances, float(left)), op.Sub(float(-right), distances))
    return op.Mul(op.Clip(excess, 0.0, 1.0), MASKED)


def _build_adapter(ctx: GraphContext, encoded: ir.Value, offset: ir.Value) -> list[ir.Value]:
    op = ctx.op
    embedding = ctx.get_weight("pos_emb.weight")
    positions = op.Add(op.Range(0, ctx.add_dimension(encoded, 1), 1), offset)
    x = op.Slice(encoded, [0], [-1], [2])
    x = op.Add(x, op.Gather(ctx.add_weight("positions", embedding), positions))
    if (weight := ctx.weights.get("model.decoder.proj.weight")) is None:
        return [x]
    return [op.MatMul(x, op.add_initializer("encoder.adapter", weight.T))]


def _build_cross_kv(ctx: GraphContext, memory: ir.Value) -> list[ir.Value]:
    op = ctx.op
    num_layers, num_heads = ctx.dimensions.num_layers, ctx.dimensions.num_heads
    head_size = ctx.dimensions.head_size
    results = []
    for part in "kv":
        names = [f"layers.{index}.encoder_attn.{part}_proj.weight" for index in range(num_layers)]
        weight = np.concatenate([ctx.get_weight(name) for name in names]).T
        x = op.MatMul(memory, op.add_initializer(f"encoder.cross_{part}", weight))
        x = op.Transpose(op.Reshape(x, [-1, num_layers * num_heads, head_size]), perm=[1, 0, 2])
        results.append(op.Reshape(x, [num_layers, 1, num_heads, -1, head_size]))
    return results


def _build_decoder(ctx: GraphContext, tokens: ir.Value, *caches: ir.Value) -> list[ir.Value]:
    """Unlike upstream's decoder, omit the cross-attention cache outputs, which the SDK ignores."""
    op = ctx.op
    hidden_states = build_embedding(ctx, tokens)
    past_length, length = ctx.add_dimension(caches[0], 3), ctx.add_dimension(hidden_states, 1)
    rope = ctx.add_rope_tables(past_length, length, ctx.dimensions.num_heads)
    present = []
    for index in range(ctx.dimensions.num_layers):
        layer_caches = [op.Gather(cache, index) for cache in caches]
        self_attention = partial(build_self_attention, ctx, layer_caches[:2])
        cross_attention = partial(build_cross_attention, ctx, layer_caches[2:])
        hidden_states, self_kv, _ = build_decoder_layer(
            ctx, index, hidden_states, rope, self_attention, cross_attention
        )
        present.append(self_kv)
    stacked = [op.Unsqueeze(op.Concat(*part, axis=0), [1]) for part in zip(*present, strict=True)]
    return [build_lm_head(ctx, hidden_states), *stacked]
