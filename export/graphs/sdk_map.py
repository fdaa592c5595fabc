"""Giving Moonshine's SDK the alignment heads' time-shifted mean as a decoder's attention."""

import onnx_ir as ir

from ...graph.builder import SLICE_END, Builder, declare_output
from ...runtime.attention.layout import (
    ATTENTION_PREFIX,
    LAYER_ATTENTION_PREFIX,
    get_attention_names,
)
from ...runtime.decoding import AlignmentHeads

SDK_MAP_CHANGE = "The decoder's attention output is the time-shifted mean of the alignment heads."
_SHAPE = ("batch_size", 1, "decoder_sequence_length", "aligned_frames")
_FRAME_AXIS = 3
# The SDK divides a segment's duration by its frame count, but about two final frames are lost to
# Base's convolutions or a stream's last chunk. Unless they are padded, timestamps drift late.
_LOST_FRAMES = 2
# The fourth root widens narrow peaks, which the SDK's median filter would otherwise erase.
_POWER = 0.25


def add_sdk_map(
    decoder: ir.Model, alignment_heads: AlignmentHeads, frame_seconds: float
) -> ir.Model:
    """Rename the per-layer attention outputs, and add the mean under each of their old names.

    The SDK requires one attention output per layer.
    """
    graph = decoder.graph
    layers = [value for value in graph.outputs if f"{value.name}".startswith(ATTENTION_PREFIX)]
    new_names = get_attention_names(len(layers), LAYER_ATTENTION_PREFIX)
    for value, name in zip(layers, new_names, strict=True):
        value.name = name
    op = Builder(decoder, "sdk_map.")
    heads = op.Concat(*layers, axis=1)
    if alignment_heads.heads:
        heads = op.Gather(heads, list(alignment_heads.heads), axis=1)
    mean = op.ReduceMean(heads, axes=[1])

    frames, fraction = divmod(alignment_heads.offset / frame_seconds, 1)
    shift = int(frames)
    padded = op.Pad(mean, [0, 0, 0, max(-shift, 0), 0, 0, 0, max(shift, 0) + _LOST_FRAMES + 1])
    start, end = max(shift, 0), min(shift, 0)
    left = op.Slice(padded, [start], [end - 1], [_FRAME_AXIS])
    right = op.Slice(padded, [start + 1], [end or SLICE_END], [_FRAME_AXIS])
    output = op.Pow(op.Add(op.Mul(left, 1 - fraction), op.Mul(right, fraction)), _POWER)
    for name in get_attention_names(len(layers)):
        graph.outputs.append(declare_output(op.Identity(output), name, _SHAPE))
    return decoder
