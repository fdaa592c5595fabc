import json

import numpy as np
import onnx_ir as ir
import pytest

from moonshine_export.graph.builder import Builder
from moonshine_export.graph.ort_file import load_graph, save_ort
from moonshine_export.validate.clients.drivers import DRIVERS, Request
from moonshine_export.validate.clients.transcripts import ReferenceTranscript, check_client
from moonshine_export.validate.graphs.diff import compare_graphs
from moonshine_export.validate.graphs.inspection import inspect_path
from support.programs import run


def get_load_errors(path):
    return {client: reason for client, reason in inspect_path(path)["loads"].items() if reason}


def add_block_quantized_matmul(directory):
    """Add a MatMulNBits, to which ONNX Runtime 1.32 gives an attribute that 1.23.2 lacks."""
    model = load_graph(directory / "encoder_model.ort")
    op, old = Builder(model), model.graph.outputs[0]
    weight, scales = np.zeros((288, 9, 16), np.uint8), np.zeros(288 * 9)
    zero = op.MatMulNBits(old, weight, scales, K=288, N=288, bits=4, block_size=32)
    zero.producer().domain = "com.microsoft"
    new = op.Add(old, zero)
    old.name, new.name, new.type = "inner", old.name, old.type
    model.graph.outputs[0] = new
    save_ort(model, directory / "encoder_model.ort")


def swap_cache_outputs(directory):
    model = load_graph(directory / "decoder_model_merged.ort")
    outputs = list(model.graph.outputs)
    outputs[1::2], outputs[2::2] = outputs[2::2], outputs[1::2]
    model.graph.outputs.clear()
    model.graph.outputs.extend(outputs)
    save_ort(model, directory / "decoder_model_merged.ort")


def test_inspect_reports_which_clients_load_each_profile(bundles, tiny_source):
    assert get_load_errors(bundles["fast"]) == {}
    assert "MatMulInteger" in get_load_errors(bundles["exact"]).pop("Moonshine's reduced build")
    assert (
        get_load_errors(tiny_source.source_graphs[1])["moonshine-voice"]
        == "it loads only .ort files"
    )


def test_inspect_reports_a_kernel_without_the_input_type(default_quantized_encoder, tmp_path):
    save_ort(load_graph(default_quantized_encoder), tmp_path / "coarse.ort")
    for path in (default_quantized_encoder, tmp_path / "coarse.ort"):
        errors = get_load_errors(path)
        assert "no ConvInteger for int8" in errors["ONNX Runtime 1.23.2"]
        assert "moonshine-voice" in errors and "sherpa-onnx" not in errors


@pytest.mark.parametrize(
    ("modify", "rejected_by"),
    [(add_block_quantized_matmul, "moonshine-voice"), (swap_cache_outputs, "sherpa-onnx")],
)
def test_inspect_agrees_with_the_native_clients(bundle_copy, clips, modify, rejected_by):
    modify(bundle_copy)
    assert get_load_errors(bundle_copy).keys() - {"ONNX Runtime 1.23.2"} == {rejected_by}
    references = [ReferenceTranscript(clips[0].samples, clips[0].text)]
    for driver in (d for d in DRIVERS if d.name in ("moonshine-voice", "sherpa-onnx")):
        check = check_client(driver, Request(bundle_copy, "tiny", 13), ["model"], references, "en")
        assert (check.status == "failed") == (driver.name == rejected_by), check.note


def test_diff_finds_the_first_differing_tensor_in_both_branches(fast_bundle):
    original, changed = (load_graph(fast_bundle / "decoder_with_attention.ort") for _ in range(2))
    scale = changed.graph.initializers["decoder.layers.3.mlp.fc2.scale"]
    scale.const_value = ir.tensor(scale.const_value.numpy() * 2, name=scale.name)
    result = compare_graphs(changed, original, 0)
    assert result["tensors"]["changed"] == [scale.name]
    assert {run["first_difference"]["tensor"] for run in result["runs"]} == {
        n.outputs[0].name for n in scale.consumers()
    }


def test_a_decoder_that_returns_attention_is_spliced_unchanged(fast_bundle, tmp_path):
    original, spliced = fast_bundle / "decoder_with_attention.ort", tmp_path / "same.ort"
    run("splice", original, "-o", spliced)
    assert spliced.read_bytes() == original.read_bytes()


def test_a_splice_adds_outputs_and_changes_no_tensor(fast_bundle, tmp_path):
    plain, spliced = fast_bundle / "decoder_model_merged.ort", tmp_path / "spliced.ort"
    run("splice", plain, "-o", spliced)
    (changes,) = json.loads(run("inspect", spliced, "--against", plain, "--json").stdout).values()
    added = [f"cross_attentions.{layer}" for layer in range(6)]
    assert changes["outputs"] == {"added": added, "removed": [], "changed": [], "moved": []}
    assert not any(changes["tensors"].values()) and not any(changes["inputs"].values())
    runs = [(r["first_difference"], r["shared_tensors"] > 99) for r in changes["runs"]]
    assert runs == [(None, True)] * 2
    assert "DynamicQuantizeMatMul" in run("inspect", fast_bundle).stdout
