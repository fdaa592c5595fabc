import json
import shutil

import numpy as np
import onnx
import onnx_ir as ir
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from moonshine_export.export.splicing import splice_file
from moonshine_export.graph.onnx_file import serialize_model
from moonshine_export.graph.ort_file import load_graph, save_optimized
from moonshine_export.runtime.attention.graph_pair import GraphPair
from moonshine_export.runtime.errors import MoonshineError
from moonshine_export.surgery.passes import splice
from moonshine_export.surgery.passes.splice import ExposeCrossAttention
from moonshine_export.validate.attention.reference import trace_graphs
from moonshine_export.validate.graphs.splice_check import build_sample_feed
from support.graphs import build_flat_decoder, randomize_names, run_graph
from support.programs import run


def compute_attention(model, cached=False):
    outputs = run_graph(ExposeCrossAttention()(model).model, build_sample_feed(model, cached))
    return np.stack([tensor for name, tensor in outputs.items() if name.startswith("cross_")])


@given(st.integers(0, 2**32))
def test_splice_is_invariant_to_names_and_node_order(seed):
    scrambled = randomize_names(build_flat_decoder(), seed, shuffle=True)
    assert np.array_equal(compute_attention(scrambled), compute_attention(build_flat_decoder()))


@settings(max_examples=3)
@given(seed=st.integers(0, 2**32), cached=st.booleans())
def test_merged_decoder_splice_is_invariant_to_names_and_node_order(tiny_source, seed, cached):
    scrambled = randomize_names(load_graph(tiny_source.source_graphs[1]), seed, shuffle=True)
    expected = compute_attention(load_graph(tiny_source.source_graphs[1]), cached)
    assert np.array_equal(compute_attention(scrambled, cached), expected)


@pytest.mark.parametrize("operator", ["Attention", "MultiHeadAttention"])
def test_fused_operator_exposes_its_attention_weights(operator):
    actual = compute_attention(build_flat_decoder(operator))
    np.testing.assert_allclose(actual, compute_attention(build_flat_decoder()), atol=1e-5)


def test_unsupported_fused_operator_is_rejected():
    model = build_flat_decoder("MultiHeadAttention")
    for node in (node for node in model.graph if node.op_type == "MultiHeadAttention"):
        node.op_type = "GroupQueryAttention"
    with pytest.raises(MoonshineError, match="fused into GroupQueryAttention"):
        ExposeCrossAttention()(model)


def test_attention_weights_match_transformers(tiny_source, tiny_reference, tmp_path):
    encoder, decoder = tiny_source.float_graphs
    result = splice_file(decoder, tmp_path / "decoder.onnx")
    assert result.bytes_after < 1.01 * result.bytes_before
    pair = GraphPair(encoder, tmp_path / "decoder.onnx")
    expected = tiny_reference.pytorch["clean"][0]
    for prefill_only in (False, True):
        actual = trace_graphs(pair, expected.samples, expected.tokens, prefill_only=prefill_only)
        np.testing.assert_allclose(actual.attention, expected.attention, atol=1e-4)


def test_splice_selects_layers_and_is_idempotent(tmp_path):
    ir.save(
        build_flat_decoder(), tmp_path / "in.onnx", external_data="in.data", size_threshold_bytes=64
    )
    first = run("splice", tmp_path / "in.onnx", "-o", tmp_path / "a.ort", "--layers", "1", "--json")
    assert json.loads(first.stdout)["added"] == ["cross_attentions.1"]
    assert splice_file(tmp_path / "a.ort", tmp_path / "b.onnx").added == ["cross_attentions.0"]
    assert splice_file(tmp_path / "b.onnx", tmp_path / "c.onnx").added == []
    assert (tmp_path / "c.onnx").read_bytes() == (tmp_path / "b.onnx").read_bytes()
    arguments = (tmp_path / "in.onnx", "-o", tmp_path / "d.ort", "--layers", "0-2")
    assert "no layer 2" in run("splice", *arguments, status=1).stderr


def test_optimized_ort_decoder_gives_word_timestamps_in_moonshine_voice(
    tiny_source, fast_bundle, clips, tmp_path
):
    from moonshine_voice import ModelArch, Transcriber

    shutil.copy(fast_bundle / "tokenizer.bin", tmp_path)
    for graph, name in zip(
        tiny_source.source_graphs, ("encoder_model", "decoder_model_merged"), strict=True
    ):
        save_optimized(graph, tmp_path / f"{name}.ort")
    splice_file(tmp_path / "decoder_model_merged.ort", tmp_path / "decoder_with_attention.ort")
    with Transcriber(tmp_path, ModelArch.TINY, options={"word_timestamps": "true"}) as client:
        lines = client.transcribe_without_streaming(clips[0].samples.tolist(), 16000).lines
    assert [word.word for line in lines for word in line.words] == clips[0].text.split()


def test_invalid_splice_is_not_written(monkeypatch, tmp_path):
    def find_self_attention(model):
        return {model.graph: [node for node in model.graph if node.op_type == "Softmax"][::2]}

    monkeypatch.setattr(splice, "find_cross_attention", find_self_attention)
    (tmp_path / "in.onnx").write_bytes(serialize_model(build_flat_decoder()))
    with pytest.raises(MoonshineError, match="does not have the encoder's length"):
        splice_file(tmp_path / "in.onnx", tmp_path / "out.onnx")
    assert [path.name for path in tmp_path.iterdir()] == ["in.onnx"]


def test_invalid_inputs_are_rejected_and_unmodified(fast_bundle, tmp_path):
    (directory := tmp_path / "models").mkdir()
    ir.save(
        build_flat_decoder(),
        tmp_path / "outer.onnx",
        external_data="outer.data",
        size_threshold_bytes=64,
    )
    escaping = onnx.load(tmp_path / "outer.onnx", load_external_data=False)
    for tensor in (tensor for tensor in escaping.graph.initializer if tensor.external_data):
        tensor.external_data[0].value = "../outer.data"
    (directory / "outer.data").symlink_to(tmp_path / "outer.data")
    lfs_pointer = b"version https://git-lfs.github.com/spec/v1\noid sha256:00\n"
    cases = {
        "encoder.ort": ((fast_bundle / "encoder_model.ort").read_bytes(), "probably an encoder"),
        "gpt.onnx": (serialize_model(build_flat_decoder(reads_encoder=False)), "decoder-only"),
        "partial.onnx": (serialize_model(build_flat_decoder())[:999], "truncated"),
        "partial.ort": (
            (fast_bundle / "decoder_model_merged.ort").read_bytes()[:999_999],
            "truncated",
        ),
        "pointer.onnx": (lfs_pointer, "Git LFS pointer"),
        "escaping.onnx": (escaping.SerializeToString(), "outside its directory"),
        "linked.onnx": ((tmp_path / "outer.onnx").read_bytes(), "outside its directory"),
    }
    for name, (content, message) in cases.items():
        (directory / name).write_bytes(content)
        with pytest.raises(MoonshineError, match=message):
            splice_file(directory / name, tmp_path / "out.ort")
        assert (directory / name).read_bytes() == content
    decoder = shutil.copy(fast_bundle / "decoder_model_merged.ort", directory)
    assert "never changed" in run("splice", decoder, "-o", decoder, "--force", status=2).stderr
