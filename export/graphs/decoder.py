"""The fast profile's merged decoders, in float. All have the source graph's signature."""

from collections.abc import Mapping
from functools import partial

import numpy as np
import onnx_ir as ir

from ...graph.builder import declare_output, make_value
from ...runtime.attention.layout import (
    BRANCH_INPUT,
    FRAME_COUNTS_INPUT,
    get_attention_names,
    get_cache_names,
)
from ...runtime.targets import DecoderForm
from ...upstream.weights import ModelDimensions
from .layers import (
    AttentionBuilder,
    GraphContext,
    build_cacheless_cross_attention,
    build_cross_attention,
    build_cross_kv,
    build_decoder_layer,
    build_embedding,
    build_lm_head,
    build_self_attention,
)

# The subgraphs of a batching decoder that never run when frame counts are passed.
UNBATCHED_BRANCHES = ("later_calls", "make_audio_caches")

_BATCH = "batch_size"
_TOKENS = "decoder_sequence_length"
_PAST = "past_decoder_sequence_length"
_FRAMES = "encoder_sequence_length_out"
# sherpa-onnx considers prefill complete once the cross-attention caches are longer than 1.
_UNUSED_CACHE_LENGTH = 2
_MASKED = -1e30


def build_decoder(
    dimensions: ModelDimensions, weights: Mapping[str, np.ndarray], form: DecoderForm
) -> ir.Model:
    return _DecoderBuilder(dimensions, weights, form).build()


class _DecoderBuilder:
    def __init__(
        self, dimensions: ModelDimensions, weights: Mapping[str, np.ndarray], form: DecoderForm
    ) -> None:
        self.dimensions = dimensions
        self.form = form
        self.attention_names = [] if form == "plain" else get_attention_names(dimensions.num_layers)
        self.input_ids = make_value("input_ids", ir.DataType.INT64, [_BATCH, _TOKENS])
        memory_shape = [_BATCH, "encoder_sequence_length", dimensions.hidden_size]
        self.memory = make_value("encoder_hidden_states", ir.DataType.FLOAT, memory_shape)
        caches = [
            make_value(name, ir.DataType.FLOAT, self._get_cache_shape(name, _PAST))
            for name in get_cache_names("past_key_values", dimensions.num_layers)
        ]
        pairs = [caches[i : i + 2] for i in range(0, len(caches), 2)]
        self.self_caches, self.cross_caches = pairs[0::2], pairs[1::2]
        self.is_cached = make_value(BRANCH_INPUT, ir.DataType.BOOL, [1])
        inputs = [self.input_ids, self.memory, *caches, self.is_cached]
        self.ctx = GraphContext("decoder", dimensions, weights, inputs)
        self.op = self.ctx.op

    def build(self) -> ir.Model:
        # The embedding and lm_head stay outside any If, so the largest weight is prepacked once.
        embedded = build_embedding(self.ctx, self.input_ids)
        builders = {"cacheless": self._build_cacheless, "batching": self._build_batching}
        hidden_states, *outputs = builders.get(self.form, self._build_cached)(embedded)
        self._declare_outputs([build_lm_head(self.ctx, hidden_states), *outputs])
        return self.ctx.model

    def _build_cached(self, x: ir.Value) -> list[ir.Value]:
        def cross_attend(index: int, queries: ir.Value) -> list[ir.Value]:
            caches = build_cross_kv(self.ctx, index, self.memory)
            return [*build_cross_attention(self.ctx, caches, queries), *caches]

        return self.op.add_if(
            self.is_cached,
            later_calls=partial(self._build_decode_step, x),
            first_call=lambda: self._build_layers(x, 0, self._attend_without_past, cross_attend),
        )

    def _build_cacheless(self, x: ir.Value) -> list[ir.Value]:
        """Keep weights outside every If, since ONNX Runtime prepacks a copy for each branch."""

        def cross_attend(index: int, queries: ir.Value) -> list[ir.Value]:
            outputs = build_cacheless_cross_attention(self.ctx, index, queries, self.memory)
            return [*outputs, *self._add_unused_caches()]

        return self._build_shared_layers(x, cross_attend)

    def _build_batching(self, x: ir.Value) -> list[ir.Value]:
        """Batches use the prefill branch, since ONNX Runtime prepacks no weight in a nested If."""
        op = self.op
        counts = self._add_frame_counts_input()
        has_counts = op.Greater(op.Size(counts), 0)

        def build_prefill_or_batch() -> list[ir.Value]:
            zeros = np.zeros((1, 1, 1), np.float32)
            (mask,) = op.add_if(
                has_counts,
                mask_padding=lambda: [self._build_padding_mask(counts)],
                mask_nothing=lambda: [op.Constant(value=ir.tensor(zeros))],
            )

            def cross_attend(index: int, queries: ir.Value) -> list[ir.Value]:
                caches = op.add_if(
                    has_counts,
                    skip_audio_caches=self._add_unused_caches,
                    make_audio_caches=partial(build_cross_kv, self.ctx, index, self.memory),
                )
                return [
                    *build_cacheless_cross_attention(self.ctx, index, queries, self.memory, mask),
                    *caches,
                ]

            return self._build_shared_layers(x, cross_attend)

        return op.add_if(
            op.And(self.is_cached, op.Not(has_counts)),
            later_calls=partial(self._build_decode_step, x),
            first_call_or_batch=build_prefill_or_batch,
        )

    def _build_decode_step(self, x: ir.Value) -> list[ir.Value]:
        def cross_attend(index: int, queries: ir.Value) -> list[ir.Value]:
            # Return empty cross-attention caches, as the source graph does, to avoid a copy.
            empty = self._add_zero_caches(batch=0, length=1)
            return [*build_cross_attention(self.ctx, self.cross_caches[index], queries), *empty]

        return self._build_layers(x, self._add_past_length(), self._attend_with_past, cross_attend)

    def _build_shared_layers(self, x: ir.Value, cross_attend: AttentionBuilder) -> list[ir.Value]:
        """Build layers that serve both prefill and decode steps."""

        def self_attend(index: int, *qkv: ir.Value) -> list[ir.Value]:
            return self.op.add_if(
                self.is_cached,
                with_past=partial(self._attend_with_past, index, *qkv),
                without_past=partial(self._attend_without_past, index, *qkv),
            )

        position = self.op.Where(self.op.Squeeze(self.is_cached), self._add_past_length(), 0)
        return self._build_layers(x, position, self_attend, cross_attend)

    def _build_layers(
        self,
        x: ir.Value,
        position: ir.Value | int,
        self_attend: AttentionBuilder,
        cross_attend: AttentionBuilder,
    ) -> list[ir.Value]:
        """Return the final hidden states, every KV cache, then each layer's attention weights."""
        ctx = self.ctx
        length = ctx.add_dimension(x, 1)
        rope = ctx.add_rope_tables(position, length, self.dimensions.num_heads)
        caches, attentions = [], []
        for index in range(self.dimensions.num_layers):
            builders = partial(self_attend, index), partial(cross_attend, index)
            x, self_kv, (attention, *cross_kv) = build_decoder_layer(ctx, index, x, rope, *builders)
            caches += [*self_kv, *cross_kv]
            attentions.append(attention)
        return [x, *caches, *(attentions if self.attention_names else [])]

    def _add_past_length(self) -> ir.Value:
        return self.ctx.add_dimension(self.self_caches[0][0], 2)

    def _attend_with_past(self, index: int, *qkv: ir.Value) -> list[ir.Value]:
        return build_self_attention(self.ctx, self.self_caches[index], *qkv)

    def _attend_without_past(self, _index: int, *qkv: ir.Value) -> list[ir.Value]:
        """Prefill ignores the cache inputs, since clients pass placeholders of any shape."""
        return build_self_attention(self.ctx, [], *qkv)

    def _add_unused_caches(self) -> list[ir.Value]:
        return self._add_zero_caches(batch=1, length=_UNUSED_CACHE_LENGTH)

    def _add_zero_caches(self, batch: int, length: int) -> list[ir.Value]:
        shape = (batch, self.dimensions.num_heads, length, self.dimensions.head_size)
        zeros = np.zeros(shape, np.float32)
        return [self.op.Constant(value=ir.tensor(zeros)) for _ in "kv"]

    def _add_frame_counts_input(self) -> ir.Value:
        """An input with an initializer is optional, and clients do not see it among the inputs."""
        counts = self.op.add_initializer(FRAME_COUNTS_INPUT, np.zeros(0, np.int64))
        counts.shape = ir.Shape(["counted_clips"])
        self.ctx.graph.inputs.append(counts)
        return counts

    def _build_padding_mask(self, counts: ir.Value) -> ir.Value:
        op = self.op
        frames = op.Range(0, self.ctx.add_dimension(self.memory, 1), 1)
        return op.Where(op.Less(frames, op.Unsqueeze(counts, [1, 2])), 0.0, _MASKED)

    def _declare_outputs(self, values: list[ir.Value]) -> None:
        dimensions = self.dimensions
        shapes = {"logits": [_BATCH, _TOKENS, dimensions.vocab_size]}
        for name in get_cache_names("present", dimensions.num_layers):
            shapes[name] = self._get_cache_shape(name, f"{_PAST} + 1")
        for name in self.attention_names:
            shapes[name] = [_BATCH, "attention_heads", _TOKENS, "encoder_frames"]
        for value, (name, shape) in zip(values, shapes.items(), strict=True):
            self.ctx.graph.outputs.append(declare_output(value, name, shape))

    def _get_cache_shape(self, name: str, self_length: str) -> list[int | str]:
        length = self_length if ".decoder." in name else _FRAMES
        return [_BATCH, self.dimensions.num_heads, length, self.dimensions.head_size]
