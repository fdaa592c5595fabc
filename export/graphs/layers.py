"""Moonshine's layers as float ONNX nodes, in the fused operators of its SDK's reduced build."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from ...graph.builder import Builder
from ...upstream.weights import ModelDimensions, is_lm_head_tied

_OPSET = 17
EPSILON = 1e-5
UNTIED_EMBEDDING = "decoder.embedding"
# Takes a layer's projections. Returns the attention output, then any extra outputs.
AttentionBuilder = Callable[..., Sequence[ir.Value]]
_SWAP_HEADS_AND_TIME = [0, 2, 1, 3]


class GraphContext:
    """An encoder or decoder graph under construction, with its weights and node builder."""

    def __init__(
        self,
        component: str,
        dimensions: ModelDimensions,
        weights: Mapping[str, np.ndarray],
        inputs: list[Any],
    ) -> None:
        self.component = component
        self.dimensions = dimensions
        self.weights = weights
        self.graph = ir.Graph(inputs, [], nodes=[], opset_imports={"": _OPSET}, name=component)
        self.model = ir.Model(self.graph, ir_version=8, producer_name="moonshine-export")
        self.op = Builder(self.model)
        self._initializers: dict[str, ir.Value] = {}

    def get_weight(self, name: str) -> np.ndarray:
        return self.weights[f"model.{self.component}.{name}"]

    def add_weight(self, name: str, array: np.ndarray) -> ir.Value:
        if name not in self._initializers:
            self._initializers[name] = self.op.add_initializer(f"{self.component}.{name}", array)
        return self._initializers[name]

    def add_linear(self, x: ir.Value, name: str, bias: bool = True, scale: float = 1.0) -> ir.Value:
        x = self.op.MatMul(x, self.add_weight(name, self.get_weight(f"{name}.weight").T * scale))
        has_bias = bias and f"model.{self.component}.{name}.bias" in self.weights
        return self.op.Add(x, self.get_weight(f"{name}.bias") * scale) if has_bias else x

    def add_layer_norm(self, x: ir.Value, name: str) -> ir.Value:
        return self.op.LayerNormalization(x, self.get_weight(f"{name}.weight"), epsilon=EPSILON)

    def add_rope_tables(
        self, start: Any, count: ir.Value, num_heads: int
    ) -> tuple[ir.Value, ir.Value]:
        """Return RoPE cos and sin for `count` positions from `start`, with no maximum length."""
        op = self.op
        positions = op.Cast(op.Range(start, op.Add(count, start), 1), to=int(ir.DataType.FLOAT))
        angles = op.Mul(
            op.Unsqueeze(positions, [1]), self.dimensions.compute_frequencies(num_heads)
        )
        return op.Cos(angles), op.Sin(angles)

    def add_qkv_projection(
        self, x: ir.Value, name: str, rope: tuple[ir.Value, ir.Value], num_heads: int
    ) -> list[ir.Value]:
        """Return a self-attention's rotated queries and keys, and its values."""
        *rotated, value = (self.add_linear(x, f"{name}.{part}_proj") for part in "qkv")
        rotary_dim = 2 * len(self.dimensions.compute_frequencies(num_heads))
        options = {"interleaved": 1, "num_heads": num_heads, "rotary_embedding_dim": rotary_dim}
        return [*(self.op.RotaryEmbedding(y, [0], *rope, **options) for y in rotated), value]

    def add_dimension(self, x: ir.Value, axis: int) -> ir.Value:
        return self.op.Gather(self.op.Shape(x), axis)


def build_embedding(ctx: GraphContext, ids: ir.Value) -> ir.Value:
    """A tied embedding shares the lm_head's initializer."""
    embedding = ctx.get_weight("embed_tokens.weight")
    lm_head = ctx.add_weight("head", ctx.weights["proj_out.weight"])
    is_tied = is_lm_head_tied(ctx.weights)
    weight = lm_head if is_tied else ctx.op.add_initializer(UNTIED_EMBEDDING, embedding)
    return ctx.op.Gather(weight, ids)


def build_lm_head(ctx: GraphContext, hidden_states: ir.Value) -> ir.Value:
    lm_head = ctx.add_weight("head", ctx.weights["proj_out.weight"])
    x = ctx.add_layer_norm(hidden_states, "norm")
    return ctx.op.MatMul(x, ctx.op.Transpose(lm_head, perm=[1, 0]))


def build_self_attention(
    ctx: GraphContext, past: Sequence[ir.Value], *qkv: ir.Value
) -> list[ir.Value]:
    """Return the self-attention output, and the updated key and value caches.

    `past` is the key and value caches, each [batch, heads, time, head_size], or is empty.
    """
    optional_inputs = [None, None, None, *past] if past else []
    return ctx.op.MultiHeadAttention(
        *qkv, *optional_inputs, num_heads=ctx.dimensions.num_heads, unidirectional=1, outputs=3
    )


def build_decoder_layer(
    ctx: GraphContext,
    index: int,
    hidden_states: ir.Value,
    rope: tuple[ir.Value, ir.Value],
    self_attention: AttentionBuilder,
    cross_attention: AttentionBuilder,
) -> tuple[ir.Value, list[ir.Value], list[ir.Value]]:
    """Return the hidden states, and the extra outputs of self-attention and cross-attention."""
    op = ctx.op
    layer = f"layers.{index}"

    x = ctx.add_layer_norm(hidden_states, f"{layer}.input_layernorm")
    qkv = ctx.add_qkv_projection(x, f"{layer}.self_attn", rope, ctx.dimensions.num_heads)
    x, *present = self_attention(*qkv)
    hidden_states = op.Add(hidden_states, ctx.add_linear(x, f"{layer}.self_attn.o_proj"))

    x = ctx.add_layer_norm(hidden_states, f"{layer}.post_attention_layernorm")
    # Scaling the weights, not the matmul's output, keeps ONNX Runtime on its single-row kernel.
    x = ctx.add_linear(x, f"{layer}.encoder_attn.q_proj", scale=ctx.dimensions.head_size**-0.5)
    x, *extra = cross_attention(x)
    hidden_states = op.Add(hidden_states, ctx.add_linear(x, f"{layer}.encoder_attn.o_proj"))

    x = ctx.add_layer_norm(hidden_states, f"{layer}.final_layernorm")
    x, gate = op.Split(ctx.add_linear(x, f"{layer}.mlp.fc1"), axis=-1, outputs=2)
    x = op.Mul(x, op.QuickGelu(gate, alpha=1.0))
    return op.Add(hidden_states, ctx.add_linear(x, f"{layer}.mlp.fc2")), present, extra


def build_cross_kv(ctx: GraphContext, index: int, memory: ir.Value) -> list[ir.Value]:
    """Return layer `index`'s cross-attention keys and values of `memory`, the encoder output."""
    name = f"layers.{index}.encoder_attn"
    return [_split_heads(ctx, ctx.add_linear(memory, f"{name}.{part}_proj")) for part in "kv"]


def build_cross_attention(
    ctx: GraphContext, caches: Sequence[ir.Value], queries: ir.Value
) -> tuple[ir.Value, ir.Value]:
    op = ctx.op
    keys, values = caches
    attention = op.Softmax(op.FusedMatMul(_split_heads(ctx, queries), keys, transB=1), axis=-1)
    return _merge_heads(ctx, op.MatMul(attention, values)), attention


def build_cacheless_cross_attention(
    ctx: GraphContext, index: int, queries: ir.Value, memory: ir.Value, mask: ir.Value | None = None
) -> tuple[ir.Value, ir.Value]:
    """Apply k_proj's weight to the queries, and v_proj after the weighted sum over frames.

    This needs no cross-attention KV cache. `mask` [batch, 1, frames] is added to the scores.
    k_proj's bias is omitted, since it adds a constant to every score and softmax cancels that.
    """
    op = ctx.op
    name = f"layers.{index}.encoder_attn"
    num_heads, head_size = ctx.dimensions.num_heads, ctx.dimensions.head_size
    hidden_size = ctx.dimensions.hidden_size
    # Expand the queries to one row per head, with zeros outside that head's channels.
    head_mask = np.eye(num_heads, dtype=np.float32).repeat(head_size, axis=1)
    rows = op.Reshape(op.Mul(op.Unsqueeze(queries, [2]), head_mask), [0, -1, hidden_size])
    k_weight = ctx.add_weight(f"{name}.k_proj.transposed", ctx.get_weight(f"{name}.k_proj.weight"))
    # With the frames as the first operand, ONNX Runtime reads them without copying them.
    scores = op.FusedMatMul(memory, op.MatMul(rows, k_weight), transB=1)
    scores = op.Transpose(scores, perm=[0, 2, 1])
    attention = op.Softmax(scores if mask is None else op.Add(scores, mask), axis=-1)

    values = ctx.add_linear(op.MatMul(attention, memory), f"{name}.v_proj")
    diagonal = np.arange(num_heads) * (num_heads + 1)
    values = op.Reshape(values, [0, -1, num_heads * num_heads, head_size])
    values = op.Gather(values, diagonal, axis=2)
    weights = op.Reshape(op.Unsqueeze(attention, [2]), [0, -1, num_heads, 0])
    return op.Reshape(values, [0, 0, hidden_size]), op.Transpose(weights, perm=_SWAP_HEADS_AND_TIME)


def _split_heads(ctx: GraphContext, x: ir.Value) -> ir.Value:
    shape = [0, 0, ctx.dimensions.num_heads, ctx.dimensions.head_size]
    return ctx.op.Transpose(ctx.op.Reshape(x, shape), perm=_SWAP_HEADS_AND_TIME)


def _merge_heads(ctx: GraphContext, x: ir.Value) -> ir.Value:
    return ctx.op.Reshape(ctx.op.Transpose(x, perm=_SWAP_HEADS_AND_TIME), [0, 0, -1])
