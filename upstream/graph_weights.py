"""Recover Moonshine's weights and dimensions from its float ONNX graphs, by data flow alone."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir

from ..graph.dataflow import (
    find_dependents,
    get_constant,
    get_input,
    iter_ancestors,
    iter_descendants,
)
from ..graph.onnx_file import load_onnx
from ..runtime.errors import MoonshineError


class RecoveryError(MoonshineError):
    """The graphs load, but do not match the Moonshine architecture of transformers."""


@dataclass(frozen=True)
class RecoveredWeights:
    """Arguments for transformers' MoonshineConfig, and a state dictionary for its model."""

    config: dict[str, Any]
    weights: dict[str, np.ndarray]


def recover_weights(encoder_file: Path, decoder_file: Path) -> RecoveredWeights:
    """Read both graphs. Raise RecoveryError for a missing or unexpected weight."""
    weights: dict[str, np.ndarray] = {}
    encoder = _WeightReader(load_onnx(encoder_file).graph, weights, encoder_file.name)
    encoder_layers, encoder_head_dim = encoder.read_encoder()
    decoder = _WeightReader(load_onnx(decoder_file).graph, weights, decoder_file.name)
    decoder_layers, decoder_head_dim = decoder.read_decoder()

    rotary_dim, theta = decoder.read_rope_parameters()
    embedding = weights["model.decoder.embed_tokens.weight"]
    vocab_size, hidden_size = embedding.shape
    config = {
        "vocab_size": vocab_size,
        "hidden_size": hidden_size,
        "intermediate_size": len(weights["model.encoder.layers.0.mlp.fc1.weight"]),
        "encoder_num_hidden_layers": encoder_layers,
        "decoder_num_hidden_layers": decoder_layers,
        "encoder_num_attention_heads": hidden_size // encoder_head_dim,
        "decoder_num_attention_heads": hidden_size // decoder_head_dim,
        "tie_word_embeddings": np.array_equal(weights["proj_out.weight"], embedding),
        "rope_parameters": {
            "rope_type": "default",
            "rope_theta": theta,
            # transformers truncates head_dim * factor, so add a margin to rotary_dim.
            "partial_rotary_factor": min(1.0, (rotary_dim + 0.25) / decoder_head_dim),
        },
    }
    return RecoveredWeights(config, weights)


class _WeightReader:
    """Adds a graph's weights to `weights` by name. Reads a merged decoder's prefill branch."""

    def __init__(self, graph: ir.Graph, weights: dict[str, np.ndarray], file_name: str) -> None:
        graph.sort()
        self.weights = weights
        self.file_name = file_name
        self.activations = find_dependents(graph, graph.inputs)
        self.nodes: list[ir.Node] = []
        for node in graph:
            is_if = node.op_type == "If"
            self.nodes += node.attributes["else_branch"].as_graph() if is_if else [node]
        self.node_weights = {n: arrays for n in self.nodes if (arrays := self._get_weights(n))}
        self.matched: set[ir.Node] = set()
        self.softmaxes = [node for node in self.nodes if node.op_type == "Softmax"]
        if not self.softmaxes:
            raise RecoveryError(f"{file_name} has no attention layers")

    def read_encoder(self) -> tuple[int, int]:
        """Return (num_layers, head_dim)."""
        prefix = "model.encoder"
        conv1 = self._match(self.nodes, "Conv", f"{prefix}.conv1")
        scale = self._match(_iter_after(conv1), "Mul", f"{prefix}.groupnorm")
        bias = self._match_bias(scale, f"{prefix}.groupnorm")
        conv2 = self._match(_iter_after(bias), "Conv", f"{prefix}.conv2")
        last = self._match(_iter_after(conv2), "Conv", f"{prefix}.conv3")
        for index, softmax in enumerate(self.softmaxes):
            layer = f"{prefix}.layers.{index}"
            last = self._read_attention(softmax, layer, "self_attn", "input_layernorm")
            last = self._read_mlp(last, layer, "post_attention_layernorm")
        self._match(_iter_after(last), "Mul", f"{prefix}.layer_norm")
        self._reject_unmatched()
        return len(self.softmaxes), self._read_head_dim()

    def read_decoder(self) -> tuple[int, int]:
        """Return (num_layers, head_dim)."""
        prefix = "model.decoder"
        last = self._match(self.nodes, "Gather", f"{prefix}.embed_tokens")
        pairs = list(zip(self.softmaxes[::2], self.softmaxes[1::2], strict=False))
        for index, (self_attn, cross) in enumerate(pairs):
            layer = f"{prefix}.layers.{index}"
            self._read_attention(self_attn, layer, "self_attn", "input_layernorm")
            last = self._read_attention(cross, layer, "encoder_attn", "post_attention_layernorm")
            last = self._read_mlp(last, layer, "final_layernorm")
        norm = self._match(_iter_after(last), "Mul", f"{prefix}.norm")
        self._match(_iter_after(norm), "MatMul", "proj_out")
        self._reject_unmatched()
        return len(pairs), self._read_head_dim()

    def read_rope_parameters(self) -> tuple[int, float]:
        """Return (rotary_dim, rope_theta), from the frequencies that feed the Cos node."""
        for cosine in (node for node in self.nodes if node.op_type == "Cos"):
            for node in iter_ancestors(get_input(cosine, 0)):
                for array in map(get_constant, node.inputs):
                    if array is not None and array.dtype.kind == "f" and array.size > 1:
                        min_frequency = float(array.ravel()[-1])
                        count = array.size
                        return 2 * count, float(f"{min_frequency ** (-count / (count - 1)):.4g}")
        raise RecoveryError(f"{self.file_name} has no rotary frequencies")

    def _read_attention(self, softmax: ir.Node, layer: str, block: str, norm: str) -> ir.Node:
        name = f"{layer}.{block}"
        qk = self._find_attention_matmul(self._iter_before(softmax, 0), name)
        context = self._find_attention_matmul(_iter_after(softmax), name)
        query = self._match(self._iter_before(qk, 0), "MatMul", f"{name}.q_proj")
        self._match(self._iter_before(qk, 1), "MatMul", f"{name}.k_proj")
        self._match(self._iter_before(context, 1), "MatMul", f"{name}.v_proj")
        self._match(self._iter_before(query, 0), "Mul", f"{layer}.{norm}")
        return self._match(_iter_after(context), "MatMul", f"{name}.o_proj")

    def _read_mlp(self, node: ir.Node, layer: str, norm: str) -> ir.Node:
        node = self._match(_iter_after(node), "Mul", f"{layer}.{norm}")
        for name in (f"{layer}.mlp.fc1", f"{layer}.mlp.fc2"):
            node = self._match_bias(self._match(_iter_after(node), "MatMul", name), name)
        return node

    def _read_head_dim(self) -> int:
        """Read the last dimension of the Reshape that splits the first query into heads."""
        ancestors = self._iter_before(self.softmaxes[0], 0)
        for node in _iter_after(next(n for n in ancestors if n in self.node_weights)):
            if node.op_type == "Reshape":
                target = get_input(node, 1)
                producer = target.producer()
                is_concat = producer is not None and producer.op_type == "Concat"
                size = get_constant(producer.inputs[-1] if producer and is_concat else target)
                if size is not None and size.ravel()[-1] > 0:
                    return int(size.ravel()[-1])
                break
        raise RecoveryError(f"{self.file_name} has no constant head_dim")

    def _get_weights(self, node: ir.Node) -> list[np.ndarray]:
        if node.outputs[0] not in self.activations:
            return []
        arrays = (get_constant(value) for value in node.inputs if value not in self.activations)
        return [a for a in arrays if a is not None and a.dtype.kind == "f" and a.size > 1]

    def _match(self, candidates: Iterable[ir.Node], op_type: str, name: str) -> ir.Node:
        """Record as `name` the weights of the first candidate with any, which must be `op_type`."""
        node = next((node for node in candidates if node in self.node_weights), None)
        op_types = (op_type, "LayerNormalization") if op_type == "Mul" else (op_type,)
        if node is None or node.op_type not in op_types or node in self.matched:
            raise RecoveryError(f"{self.file_name} has no weight for {name}")
        self.matched.add(node)
        weight, *bias = self.node_weights[node]
        reshaped = {"MatMul": weight.T, "Mul": weight.ravel()}.get(op_type, weight)
        self.weights[f"{name}.weight"] = reshaped
        if bias and (op_type == "Conv" or bias[0].any()):
            self.weights[f"{name}.bias"] = bias[0]
        return node

    def _match_bias(self, producer: ir.Node, name: str) -> ir.Node:
        for node in producer.outputs[0].consumers():
            if node.op_type == "Add" and node in self.node_weights:
                self.matched.add(node)
                self.weights[f"{name}.bias"] = self.node_weights[node][0].ravel()
                return node
        raise RecoveryError(f"{self.file_name} has no weight for {name}.bias")

    def _find_attention_matmul(self, candidates: Iterable[ir.Node], name: str) -> ir.Node:
        node = next((node for node in candidates if node.op_type == "MatMul"), None)
        if node is None or node in self.node_weights:
            raise RecoveryError(f"{self.file_name} has no attention matmul for {name}")
        return node

    def _reject_unmatched(self) -> None:
        for node, arrays in self.node_weights.items():
            if node not in self.matched:
                raise RecoveryError(
                    f"{self.file_name} has an unexpected weight of shape {list(arrays[0].shape)} "
                    f"at {node.op_type} node {node.name!r}"
                )

    def _iter_before(self, node: ir.Node, input_index: int) -> Iterable[ir.Node]:
        return iter_ancestors(get_input(node, input_index), self.activations)


def _iter_after(node: ir.Node) -> Iterable[ir.Node]:
    return iter_descendants(node.outputs[0])
