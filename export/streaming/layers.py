"""The layers that both contracts and all formats share.

Tensors are [time, hidden_size] or [heads, time, head_size], since XNNPACK has no 4-D matmul. The
code uses `bmm` and slices, since `@` and `split` lower to copies outside the XNNPACK delegate.
"""

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor, nn
from torch.nn import functional

from ...runtime.streaming.contract import CONVOLUTION_HISTORY, SAMPLES_PER_ROW

# Far below any score, so that stale cache entries get an attention weight of exactly zero.
MASKED = -1e30


class Weights:
    """A view of the checkpoint's tensors under one prefix."""

    def __init__(self, tensors: dict[str, Tensor], prefix: str = "") -> None:
        self.tensors = tensors
        self.prefix = prefix

    def __truediv__(self, name: str | int) -> Weights:
        return Weights(self.tensors, f"{self.prefix}{name}.")

    def __getitem__(self, name: str) -> Tensor:
        return self.tensors[self.prefix + name]

    def get(self, name: str) -> Tensor | None:
        return self.tensors.get(self.prefix + name)


def make_parameter(tensor: Tensor) -> nn.Parameter:
    return nn.Parameter(tensor.contiguous(), requires_grad=False)


class Linear(nn.Module):
    def __init__(self, weight: Tensor, bias: Tensor | None = None) -> None:
        super().__init__()
        self.weight = make_parameter(weight)
        self.bias = None if bias is None else make_parameter(bias)

    def forward(self, x: Tensor) -> Tensor:
        return functional.linear(x, self.weight, self.bias)


def build_linear(weights: Weights) -> Linear:
    return Linear(weights["weight"], weights.get("bias"))


class Embedding(nn.Module):
    def __init__(self, weight: nn.Parameter) -> None:
        super().__init__()
        self.weight = weight

    def forward(self, tokens: Tensor) -> Tensor:
        return functional.embedding(tokens, self.weight)


def build_qkv(attention: Weights, head_size: int) -> Linear:
    """Return the fused q, k and v projection, with the attention scale folded into q."""
    queries = attention["q_proj.weight"] * head_size**-0.5
    return Linear(torch.cat([queries, attention["k_proj.weight"], attention["v_proj.weight"]]))


class Norm(nn.Module):
    def __init__(self, scale: Tensor) -> None:
        super().__init__()
        self.scale = make_parameter(scale)

    def forward(self, x: Tensor) -> Tensor:
        return functional.layer_norm(x, self.scale.shape, self.scale, eps=1e-5)


def build_encoder_norm(weights: Weights) -> Norm:
    """The checkpoint stores each encoder norm's scale minus 1."""
    return Norm(weights["gamma"] + 1)


def split_heads(x: Tensor, head_size: int) -> Tensor:
    if len(x) == 1:
        return x.reshape(-1, 1, head_size)
    return x.reshape(len(x), -1, head_size).transpose(0, 1)


def merge_heads(x: Tensor) -> Tensor:
    return x.reshape(1, -1) if x.shape[1] == 1 else x.transpose(0, 1).reshape(x.shape[1], -1)


def split_evenly(x: Tensor, count: int, dim: int = 0) -> list[Tensor]:
    size = x.shape[dim] // count
    return [x.narrow(dim, index * size, size) for index in range(count)]


def make_constant(values: ArrayLike) -> Tensor:
    """Return a float32 tensor that torch.export captures as a constant."""
    return torch.from_numpy(np.array(values, np.float32))


def build_less_than_mask(indices: Tensor, limit: Tensor) -> Tensor:
    """Return `indices < limit` as 1 or 0, for integer values, without a comparison operator."""
    return (limit.float() - indices).clamp(0, 1)


def to_additive_mask(visible: Tensor) -> Tensor:
    return (1 - visible) * MASKED


class CausalConvolution(nn.Module):
    """Kernel size 5 and stride 2 as one linear layer. `buffer` holds the last 4 input frames."""

    def __init__(self, weights: Weights) -> None:
        super().__init__()
        self.product = Linear(weights["weight"].transpose(1, 2).flatten(1), weights["bias"])

    def forward(self, x: Tensor, buffer: Tensor) -> tuple[Tensor, Tensor]:
        channels = x.shape[1]
        pairs = torch.cat([buffer[0].T, x]).reshape(-1, 2 * channels)
        windows = torch.cat([pairs[:-2], pairs[1:-1], pairs[2:, :channels]], dim=1)
        return self.product(windows), x[-CONVOLUTION_HISTORY:].T[None]


class Frontend(nn.Module):
    def __init__(self, weights: Weights) -> None:
        super().__init__()
        self.gain = make_parameter(weights["comp.log_k"].double().exp().float().reshape(1))
        self.epsilon = make_parameter(torch.tensor([1e-6]))
        self.filters = build_linear(weights / "linear")
        self.conv1, self.conv2 = (CausalConvolution(weights / name) for name in ("conv1", "conv2"))

    def forward(self, audio: Tensor, buffer1: Tensor, buffer2: Tensor) -> tuple[Tensor, ...]:
        x = audio.reshape(-1, SAMPLES_PER_ROW)
        x = x - x.mean(dim=1, keepdim=True)
        x = self.gain * x / ((x * x).mean(dim=1, keepdim=True) + self.epsilon).sqrt()
        # asinh, which Core ML lacks. Using |x| avoids catastrophic cancellation in the sum.
        x = x.sign() * (x.abs() + (x * x + 1).sqrt()).log()
        x, buffer1 = self.conv1(functional.silu(self.filters(x)), buffer1)
        x, buffer2 = self.conv2(functional.silu(x), buffer2)
        return x, buffer1, buffer2


class EncoderLayer(nn.Module):
    """`project` is separate from `forward`, so a caller can cache earlier frames' projections."""

    def __init__(self, weights: Weights, head_size: int) -> None:
        super().__init__()
        self.head_size = head_size
        self.attention_norm = build_encoder_norm(weights / "input_layernorm")
        self.qkv = build_qkv(weights / "self_attn", head_size)
        self.mix = build_linear(weights / "self_attn.o_proj")
        self.mlp_norm = build_encoder_norm(weights / "post_attention_layernorm")
        self.fc1 = build_linear(weights / "mlp.fc1")
        self.fc2 = build_linear(weights / "mlp.fc2")

    def project(self, x: Tensor) -> Tensor:
        return self.qkv(self.attention_norm(x))

    def forward(self, x: Tensor, projections: Tensor, first: int, mask: Tensor) -> Tensor:
        """`x` holds the query frames, which start at row `first` of `projections`."""
        queries, keys, values = split_evenly(split_heads(projections, self.head_size), 3)
        if len(x) < len(projections):
            queries = queries[:, first : first + len(x)]
        scores = queries.bmm(keys.transpose(1, 2)) + mask
        x = x + self.mix(merge_heads(scores.softmax(-1).bmm(values)))
        return x + self.fc2(functional.gelu(self.fc1(self.mlp_norm(x))))


class DecoderLayer(nn.Module):
    def __init__(self, weights: Weights, head_size: int) -> None:
        super().__init__()
        self.head_size = head_size
        self.self_norm = Norm(weights["input_layernorm.weight"])
        self.qkv = build_qkv(weights / "self_attn", head_size)
        self.self_mix = build_linear(weights / "self_attn.o_proj")
        self.cross_norm = Norm(weights["post_attention_layernorm.weight"])
        self.cross_query = Linear(weights["encoder_attn.q_proj.weight"] * head_size**-0.5)
        self.cross_mix = build_linear(weights / "encoder_attn.o_proj")
        self.mlp_norm = Norm(weights["final_layernorm.weight"])
        self.fc1 = build_linear(weights / "mlp.fc1")
        self.fc2 = build_linear(weights / "mlp.fc2")

    def forward(
        self, x: Tensor, caches: list[Tensor], rotary: list[Tensor], masks: list[Tensor]
    ) -> tuple[Tensor, ...]:
        """Return `x`, new keys and values, and attention weights. Cached keys are transposed."""
        self_keys, self_values, cross_keys, cross_values = caches
        cosines, sines, rotate_half = rotary
        self_mask, cross_mask = masks
        num_heads, capacity = self_values.shape[:2]

        qkv = split_heads(self.qkv(self.self_norm(x)), self.head_size)
        qk = qkv[: 2 * num_heads]
        values = qkv[2 * num_heads :]
        rotated = qk * cosines + functional.linear(qk, rotate_half) * sines
        queries, keys = split_evenly(rotated, 2)
        # Score the cache and the new block separately, since concatenating would copy the cache.
        scores = torch.cat([queries.bmm(self_keys), queries.bmm(keys.transpose(1, 2))], dim=2)
        probs = (scores + self_mask).softmax(-1)
        context = probs[..., :capacity].bmm(self_values) + probs[..., capacity:].bmm(values)
        x = x + self.self_mix(merge_heads(context))

        queries = split_heads(self.cross_query(self.cross_norm(x)), self.head_size)
        attention = (queries.bmm(cross_keys) + cross_mask).softmax(-1)
        x = x + self.cross_mix(merge_heads(attention.bmm(cross_values)))

        up, gate = split_evenly(self.fc1(self.mlp_norm(x)), 2, dim=1)
        return x + self.fc2(up * functional.silu(gate)), keys, values, attention
