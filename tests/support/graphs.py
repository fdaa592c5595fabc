"""Small test decoders, and graph rewrites that preserve the outputs."""

import random

import numpy as np
import onnx_ir as ir

from moonshine_export.graph.builder import Builder, declare_output, make_value
from moonshine_export.graph.onnx_file import serialize_model
from moonshine_export.runtime.onnx_engine import OnnxEngine
from moonshine_export.surgery.passes.inline_branch import InlineBranch

FLOAT = ir.DataType.FLOAT


def create_model(*inputs, opset=17):
    graph = ir.Graph(inputs, [], nodes=[], opset_imports={"": opset}, name="graph")
    model = ir.Model(graph, ir_version=10)
    return model, Builder(model)


def run_graph(model, feed):
    return OnnxEngine(serialize_model(model), optimize=False).run(feed)


def randomize_names(model, seed, shuffle=False):
    """Rename every node and internal value. With `shuffle`, use a random topological order."""
    rng = random.Random(seed)
    public = {*model.graph.inputs, *model.graph.outputs}
    for graph in list(model.graphs()):
        for value in [*graph.initializers.values(), *(v for node in graph for v in node.outputs)]:
            if value not in public and value.name:
                value.name = f"v{rng.getrandbits(48):x}"
        nodes = list(graph)
        for node in nodes:
            node.name = f"n{rng.getrandbits(48):x}"
        if shuffle:
            rng.shuffle(nodes)
            graph.remove(nodes)
            graph.extend(nodes)
    model.graph.sort()
    return model


def build_flat_decoder(attention="plain", reads_encoder=True):
    """Two layers of self- and cross-attention with 2 heads, head_dim 4 and no KV cache."""
    ids = make_value("input_ids", ir.DataType.INT64, ["batch", "tokens"])
    hidden = make_value("encoder_hidden_states", FLOAT, ["batch", "frames", 8])
    model, op = create_model(
        ids, *[hidden] * reads_encoder, opset=23 if attention == "Attention" else 17
    )
    rng = np.random.default_rng(0)

    def attend(x, source, op_type):
        q, k, v = (
            op.MatMul(operand, op.add_initializer("w", rng.normal(size=(8, 8)).astype("f")))
            for operand in (x, source, source)
        )
        if op_type == "Attention":
            return op.Attention(q, k, v, q_num_heads=2, kv_num_heads=2)
        if op_type != "plain":
            return op.MultiHeadAttention(q, k, v, num_heads=2)
        q, k, v = (op.Transpose(op.Reshape(t, [0, 0, 2, 4]), perm=[0, 2, 1, 3]) for t in (q, k, v))
        scores = op.Mul(op.MatMul(q, op.Transpose(k, perm=[0, 1, 3, 2])), 0.5)
        context = op.MatMul(op.Softmax(scores, axis=-1), v)
        return op.Reshape(op.Transpose(context, perm=[0, 2, 1, 3]), [0, 0, 8])

    x = op.Gather(op.add_initializer("embedding", rng.normal(size=(16, 8)).astype("f") / 3), ids)
    for _ in range(2):
        x = op.Tanh(op.Add(x, attend(x, x, "plain")))
        if reads_encoder:
            x = op.Tanh(op.Add(x, attend(x, hidden, attention)))
    model.graph.outputs.append(declare_output(x, "logits", ["batch", "tokens", 8]))
    return model


def extract_prefill_graph(merged):
    """Inline the prefill branch and drop the cache inputs, like optimum's decoder_model.onnx."""
    flat = InlineBranch("use_cache_branch", False)(merged).model
    for value in [value for value in flat.graph.inputs if not value.uses()]:
        flat.graph.inputs.remove(value)
    return flat
