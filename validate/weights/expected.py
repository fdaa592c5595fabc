"""The weights that each graph must store, derived from transformers' model alone."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ...runtime.streaming.contract import MAX_TOKENS, MEMORY_FRAMES, Contract
from .stored import is_structural

# The LayerNorm before each linear layer that has one, by name suffix.
_ENCODER_NORMS = {
    r"self_attn\.[qkv]_proj": "input_layernorm",
    r"mlp\.fc1": "post_attention_layernorm",
}
_DECODER_NORMS = {
    r"self_attn\.[qkv]_proj": "input_layernorm",
    r"encoder_attn\.q_proj": "post_attention_layernorm",
    r"mlp\.fc1": "final_layernorm",
}
_EMBEDDING = "model.decoder.embed_tokens.weight"
_LM_HEAD = "proj_out.weight"
# Absolute tolerance for RoPE tables and folded biases, whose error is not relative to their value.
_DERIVED_TOLERANCE = 1e-4


@dataclass(frozen=True, eq=False)
class Weight:
    """`values` is [in_features, out_features]. Any other tensor is one row.

    A graph may fold in `factor`, such as the query scale, and the weight of the preceding `norm`.
    """

    name: str
    values: np.ndarray
    factor: float = 1.0
    norm: Weight | None = None
    tolerance: float = 0.0
    may_be_transposed: bool = False
    may_be_absent: bool = False

    @property
    def names(self) -> list[str]:
        return [self.name, self.norm.name] if self.norm else [self.name]

    @property
    def is_required(self) -> bool:
        """An exporter may omit a bias of zeros or a scale of ones."""
        return not (self.may_be_absent or is_structural(self.values[:1]))

    def iter_variants(self, with_norm: bool) -> Iterator[Weight]:
        for factor in {1.0, self.factor}:
            yield replace(self, factor=factor, norm=self.norm if with_norm else None)
        if self.may_be_transposed:
            yield replace(self, values=self.values.T)

    def get_columns(self, columns: Any) -> np.ndarray:
        values = self.values[:, columns] * np.float32(self.factor)
        return values * self.norm.values.T if self.norm else values


@dataclass(frozen=True)
class ExpectedWeights:
    weights: list[Weight]
    embedding: np.ndarray | None = None


def expect_bundle_encoder(model: Any) -> ExpectedWeights:
    tensors = _select_tensors(model, r"model\.encoder\.")
    scale, shift = (tensors.pop(f"model.encoder.groupnorm.{part}") for part in ("weight", "bias"))
    # The GroupNorm's weight and bias can be folded into conv2.
    conv2 = tensors["model.encoder.conv2.weight"]
    folded_shift = np.einsum("oit,i->o", conv2, shift.astype(float))
    bias = tensors.pop("model.encoder.conv2.bias") + folded_shift
    tensors["model.encoder.conv2.weight"] = conv2 * scale[:, None]
    # One zero tap pads conv1's kernel to twice its stride.
    conv1 = tensors["model.encoder.conv1.weight"]
    tensors["model.encoder.conv1.weight"] = np.pad(conv1, [(0, 0), (0, 0), (0, 1)])
    weights = _build_weights(tensors, _ENCODER_NORMS, _get_head_dim(model))
    weights.append(_make_row("model.encoder.conv2.bias", bias, _DERIVED_TOLERANCE))
    weights.append(_get_rope_frequencies(model.model.encoder))
    return ExpectedWeights(weights)


def expect_bundle_decoder(model: Any) -> ExpectedWeights:
    tensors = _select_tensors(model, r"model\.decoder\.|proj_out")
    embedding = tensors.pop(_EMBEDDING)
    # Without a cross-attention KV cache, k_proj is applied to the queries and needs no bias.
    weights = [
        replace(
            weight,
            may_be_transposed=weight.name.endswith("encoder_attn.k_proj.weight"),
            may_be_absent=weight.name.endswith("encoder_attn.k_proj.bias"),
        )
        for weight in _build_weights(tensors, _DECODER_NORMS, _get_head_dim(model))
    ]
    weights.append(_get_rope_frequencies(model.model.decoder))
    return ExpectedWeights(weights, embedding)


# A streaming encoder step also computes the memory, and each layer's cross-attention KV.
_MEMORY_PATTERN = r"model\.decoder\.(pos_emb|proj|layers\.\d+\.encoder_attn\.[kv]_proj)\."


_SDK_GRAPH_PATTERNS = {
    "frontend": r"model\.encoder\.embedder\.",
    "encoder": r"model\.encoder\.(?!embedder)",
    "adapter": r"model\.decoder\.(pos_emb|proj)\.",
    "cross_kv": r"model\.decoder\.layers\.\d+\.encoder_attn\.[kv]_proj",
}


def expect_sdk_graph(model: Any, graph: str) -> ExpectedWeights:
    if graph in _SDK_GRAPH_PATTERNS:
        return _expect_encoder_part(model, _SDK_GRAPH_PATTERNS[graph], positions=None)
    return _expect_decoder_part(model, [_get_rope_frequencies(model.model.decoder)])


def expect_streaming_encoder(model: Any, contract: Contract) -> ExpectedWeights:
    positions = MEMORY_FRAMES if contract.is_fast else None
    return _expect_encoder_part(model, rf"model\.encoder\.|{_MEMORY_PATTERN}", positions)


def _expect_encoder_part(model: Any, pattern: str, positions: int | None) -> ExpectedWeights:
    tensors = _select_tensors(model, pattern)
    for name in tensors:
        if name.endswith("gamma"):
            tensors[name] = tensors[name] + 1
        elif name.endswith("log_k"):
            tensors[name] = np.exp(tensors[name])
        elif name.endswith("pos_emb.weight"):
            tensors[name] = tensors[name][:positions].ravel()
    return ExpectedWeights(
        _build_weights(tensors, _ENCODER_NORMS, model.config.encoder_config.head_dim)
    )


def expect_streaming_decoder(model: Any) -> ExpectedWeights:
    head_dim = model.config.head_dim
    frequencies = model.model.decoder.rotary_emb.inv_freq.numpy().repeat(2)
    padded = np.pad(frequencies, (0, head_dim - len(frequencies)))
    angles = np.outer(np.arange(MAX_TOKENS), padded)
    rotary = [
        _make_row("the rotary cosines", np.cos(angles), _DERIVED_TOLERANCE),
        _make_row("the rotary sines", np.sin(angles), _DERIVED_TOLERANCE),
    ]
    return _expect_decoder_part(model, rotary)


def _expect_decoder_part(model: Any, rotary: list[Weight]) -> ExpectedWeights:
    tensors = _select_tensors(model, rf"(?!{_MEMORY_PATTERN})(model\.decoder\.|proj_out)")
    embedding = tensors.pop(_EMBEDDING)
    weights = _build_weights(tensors, _DECODER_NORMS, model.config.head_dim)
    return ExpectedWeights(weights + rotary, embedding)


def _get_rope_frequencies(module: Any) -> Weight:
    return _make_row("the rotary frequencies", module.rotary_emb.inv_freq.numpy())


def _get_head_dim(model: Any) -> int:
    return model.config.hidden_size // model.config.decoder_num_attention_heads


def _select_tensors(model: Any, pattern: str) -> dict[str, np.ndarray]:
    state = model.state_dict()
    return {name: tensor.numpy() for name, tensor in state.items() if re.match(pattern, name)}


def _make_row(name: str, values: np.ndarray, tolerance: float = 0.0) -> Weight:
    return Weight(name, values.reshape(1, -1).astype(np.float32), tolerance=tolerance)


def _build_weights(
    tensors: dict[str, np.ndarray], norms: dict[str, str], head_dim: int
) -> list[Weight]:
    weights = []
    for name, tensor in tensors.items():
        if tensor.ndim == 3:
            # As a matmul, a convolution reads its input frames concatenated (im2col).
            tensor = tensor.swapaxes(1, 2).reshape(len(tensor), -1)
        weight = Weight(name, tensor.T) if tensor.ndim == 2 else _make_row(name, tensor)
        if "q_proj" in name:
            weight = replace(weight, factor=head_dim**-0.5)
        if norm := _find_input_norm(name, tensors, norms):
            weight = replace(weight, norm=_make_row(norm, tensors[norm]))
        weights.append(weight)
    return weights


def _find_input_norm(
    name: str, tensors: dict[str, np.ndarray], norms: dict[str, str]
) -> str | None:
    if name == _LM_HEAD:
        return "model.decoder.norm.weight"
    for linear, norm in norms.items():
        if match := re.fullmatch(rf"(.*\.){linear}\.weight", name):
            return next(key for key in tensors if key.startswith(f"{match[1]}{norm}."))
    return None
