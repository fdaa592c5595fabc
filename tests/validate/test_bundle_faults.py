"""Fault injection: each fault must fail validation with a message that identifies it."""

import json
import random
import shutil
from pathlib import Path

import numpy as np
import onnx_ir as ir
import pytest

from moonshine_export import open_export, transcribe_long
from moonshine_export.graph.builder import Builder
from moonshine_export.graph.dataflow import get_subgraphs
from moonshine_export.graph.ort_file import load_graph, save_ort
from moonshine_export.runtime.attention.layout import (
    ATTENTION_DECODER_FILE,
    BUNDLE,
    ENCODER_FILE,
    PLAIN_DECODER_FILE,
)
from moonshine_export.runtime.onnx_engine import OnnxEngine
from moonshine_export.validate import runner
from moonshine_export.validate.attention.reference import BundleReference
from moonshine_export.validate.weights import find_changed_tensor, find_weight_mismatch
from moonshine_export.validate.weights.expected import expect_bundle_decoder, expect_bundle_encoder
from support.damage import choose_corruption, corrupt_weight, load_weights
from support.programs import format_failures
from support.validation import check_bundle


def get_branches(model):
    return get_subgraphs(next(node for node in model.graph if node.op_type == "If"))


def get_attention_producer(branch, layer):
    return branch.outputs[layer - 6].producer()


def splice_self_attention(model):
    for branch in get_branches(model):
        softmax = next(node for node in branch if node.op_type == "Softmax")
        get_attention_producer(branch, 0).replace_input_with(0, softmax.outputs[0])


def swap_layers(model):
    for branch in get_branches(model):
        first, second = get_attention_producer(branch, 2), get_attention_producer(branch, 3)
        inputs = first.inputs[0], second.inputs[0]
        first.replace_input_with(0, inputs[1])
        second.replace_input_with(0, inputs[0])


def omit_attention_in_one_branch(model):
    op, branch = Builder(model), get_branches(model)[1]
    op.append_to(branch)
    branch.outputs[-2] = op.Identity(np.zeros((1, 8, 1, 1), np.float32))
    branch.outputs[-2].dtype = ir.DataType.FLOAT


def find_first_node(model, op_type, depth):
    graphs = [model.graph]
    for _ in range(depth):
        graphs = [inner for graph in graphs for node in graph for inner in get_subgraphs(node)]
    return next(node for graph in graphs for node in graph if node.op_type == op_type)


def unmask_padding(model):
    mask = find_first_node(model, "Where", depth=2)
    mask.replace_input_with(2, mask.inputs[1])


def share_scale_across_batch(model):
    find_first_node(model, "ReduceMax", depth=1).attributes["axes"] = ir.AttrInt64s("axes", [0, -1])


def swap_keys_and_values(model):
    for branch in get_branches(model):
        outputs = list(branch.outputs)
        outputs[13], outputs[14] = outputs[14], outputs[13]
        branch.outputs.clear()
        branch.outputs.extend(outputs)


def misorder_outputs(model):
    outputs = list(model.graph.outputs)
    model.graph.outputs.clear()
    model.graph.outputs.extend([outputs[0], outputs[2], outputs[1], *outputs[3:]])


def make_transpose_fault(name):
    def inject_fault(model):
        value = model.graph.initializers[name]
        value.const_value = ir.tensor(value.const_value.numpy().T.copy(), name=name)

    return inject_fault


def reverse_tiles(model):
    value = model.graph.initializers["decoder.layers.2.self_attn.o_proj.int8.tiles"]
    value.const_value = ir.tensor(value.const_value.numpy()[::-1].copy(), name=value.name)


def shift_prefill_output(model):
    op, branch = Builder(model), get_branches(model)[0]
    op.append_to(branch)
    branch.outputs[0] = op.Add(branch.outputs[0], np.linspace(-9, 9, 288))
    branch.outputs[0].dtype = ir.DataType.FLOAT


def read_placeholder_caches(model):
    op, logits = Builder(model), model.graph.outputs[0]
    shifted = op.Add(logits, op.Cast(op.Size(model.graph.inputs[2]), to=1))
    logits.name, shifted.name, shifted.type = "inner", logits.name, logits.type
    model.graph.outputs[0] = shifted


DECODER = ATTENTION_DECODER_FILE
FAULTS = [
    (
        "exact",
        DECODER,
        splice_self_attention,
        "cross_attentions.0 is not attention over the encoder",
    ),
    ("exact", DECODER, swap_layers, "cross_attentions.2 matches layer 3"),
    (
        "fast",
        DECODER,
        omit_attention_in_one_branch,
        "cross_attentions.4 is not attention over the encoder's frames (later",
    ),
    ("fast", DECODER, swap_keys_and_values, "present.3.decoder.key has error"),
    ("exact", DECODER, swap_keys_and_values, "present.3.decoder.key differs from the source"),
    ("fast", DECODER, misorder_outputs, "output 1 is present.0.decoder.value, expected"),
    (
        "fast",
        DECODER,
        make_transpose_fault("decoder.layers.2.self_attn.o_proj.int8"),
        "decoder layer 3",
    ),
    (
        "fast",
        ENCODER_FILE,
        make_transpose_fault("encoder.layers.4.self_attn.o_proj.int8"),
        "encoder layer 4",
    ),
    (
        "fast",
        PLAIN_DECODER_FILE,
        reverse_tiles,
        "decoder_model_merged.ort: model.decoder.layers.2.self_attn.o_proj",
    ),
    ("fast", PLAIN_DECODER_FILE, shift_prefill_output, "logits error (clean, first call) is"),
    ("fast", DECODER, read_placeholder_caches, "first-call caches: caches of batch 1 and length 1"),
    ("fast", DECODER, unmask_padding, "a clip attends to the padding after its frames"),
    ("fast", DECODER, share_scale_across_batch, "a clip's logits depend on the other clip"),
]


@pytest.fixture
def reference(tiny_reference):
    return tiny_reference


@pytest.mark.parametrize(("profile", "file", "inject_fault", "message"), FAULTS)
def test_injected_fault_is_reported(
    bundles, reference, tmp_path, profile, file, inject_fault, message
):
    directory = shutil.copytree(bundles[profile], tmp_path / "bundle")
    model = load_graph(directory / file)
    inject_fault(model)
    save_ort(model, directory / file)
    assert message in format_failures(check_bundle(directory, profile, reference))


def test_truncated_file_is_reported(bundle_copy, reference):
    assert check_bundle(bundle_copy, "fast", reference).passed
    (bundle_copy / DECODER).write_bytes((bundle_copy / DECODER).read_bytes()[:5_000_000])
    report = check_bundle(bundle_copy, "fast", reference)
    assert f"loads: ONNX Runtime cannot load {DECODER}" in format_failures(report)


def test_exact_graphs_fail_the_fast_profile_checks(bundles, reference):
    report = check_bundle(bundles["exact"], "fast", reference)
    assert "no kernel for MatMulInteger" in format_failures(report)


def test_clips_without_tokens_fail_validation(fast_bundle, tiny_source):
    reference = BundleReference(tiny_source, {"given": [np.zeros(16000, "f")]})
    assert "gave no tokens" in format_failures(check_bundle(fast_bundle, "fast", reference))


@pytest.mark.parametrize(
    ("file", "tensor", "selection", "factor", "message"),
    [
        (DECODER, "decoder.head.int8.padded", np.s_[:, 31999], 0.5, "proj_out.weight"),
        (
            PLAIN_DECODER_FILE,
            "decoder.head.int8.tile_scales",
            np.s_[1530, 0, 7],
            0.5,
            "output 24487",
        ),
        (PLAIN_DECODER_FILE, "decoder.head.scale", np.s_[777], 0.5, "output 777"),
        (
            PLAIN_DECODER_FILE,
            "decoder.layers.3.mlp.fc2.int8.tiles",
            np.s_[5],
            0,
            "3.mlp.fc2.weight",
        ),
        (
            DECODER,
            "decoder.layers.1.encoder_attn.k_proj.transposed.int8",
            np.s_[:, 9],
            0,
            "1.encoder_attn.k_proj.weight",
        ),
        (ENCODER_FILE, "encoder.layers.1.mlp.fc1.int8", np.s_[:, 32:48], 0, "1.mlp.fc1.weight"),
    ],
)
def test_local_weight_corruption_is_reported(
    bundle_copy, reference, file, tensor, selection, factor, message
):
    build_expected = expect_bundle_encoder if file == ENCODER_FILE else expect_bundle_decoder
    expected = build_expected(reference.model)
    assert find_weight_mismatch(bundle_copy / file, expected) == ""
    with corrupt_weight(
        [bundle_copy / file], load_weights(bundle_copy / file)[tensor], selection, factor
    ):
        assert message in find_weight_mismatch(bundle_copy / file, expected)


@pytest.mark.parametrize("file", BUNDLE.graphs)
@pytest.mark.parametrize("profile", ["exact", "fast"])
def test_random_weight_corruption_is_detected(bundles, reference, tmp_path, profile, file):
    path = shutil.copyfile(bundles[profile] / file, tmp_path / file)
    is_encoder = file == ENCODER_FILE
    expected = (expect_bundle_encoder if is_encoder else expect_bundle_decoder)(reference.model)

    def find_mismatch():
        if profile == "fast":
            return find_weight_mismatch(path, expected)
        return find_changed_tensor(path, reference.source_tensors[0 if is_encoder else 1])

    weights, rng = load_weights(path), random.Random(file)
    assert find_mismatch() == ""
    for _ in range(3):
        name, *corruption = choose_corruption(weights, rng)
        with corrupt_weight([path], weights[name], *corruption):
            assert find_mismatch(), (name, corruption)


def test_wrong_embedding_with_correct_lm_head_is_reported(bundle_copy, reference):
    graph = load_graph(bundle_copy / PLAIN_DECODER_FILE)
    scale = graph.graph.initializers["decoder.head.scale"]
    halved = scale.const_value.numpy() * np.where(np.arange(32768) == 777, 0.5, 1).astype("f")
    scale.const_value = ir.tensor(halved, name=scale.name)
    save_ort(graph, bundle_copy / PLAIN_DECODER_FILE)
    expected = expect_bundle_decoder(reference.model)
    error = find_weight_mismatch(bundle_copy / PLAIN_DECODER_FILE, expected)
    assert "in 1 rows, first for token 777" in error


def test_a_file_is_listed_only_under_checks_that_ran_it(fast_bundle, reference, monkeypatch):
    executed, listed = set(), set()
    fetch, run_spec = OnnxEngine.fetch, runner._run_spec

    def spy_fetch(engine, *arguments):
        executed.add(Path(engine.label).name)
        return fetch(engine, *arguments)

    def spy_run_spec(directory, spec, runtime):
        name, files, *_ = spec
        executed.clear()
        result = run_spec(directory, spec, runtime)
        if name in ("decodes", "first-call caches", "batches", "attention maps"):
            assert set(files) <= executed
            listed.update((name, file) for file in files)
        return result

    monkeypatch.setattr(OnnxEngine, "fetch", spy_fetch)
    monkeypatch.setattr(runner, "_run_spec", spy_run_spec)
    report = check_bundle(fast_bundle, "fast", reference)
    assert ("batches", PLAIN_DECODER_FILE) in listed
    files_with_thresholds = [check.files for check in report.checks if check.limits]
    assert files_with_thresholds == [[name] for name in BUNDLE.graphs]


def test_a_config_that_contradicts_the_graphs_fails(bundle_copy, reference):
    config = json.loads((bundle_copy / "config.json").read_text())
    (bundle_copy / "config.json").write_text(json.dumps(config | {"num_layers": 8}))
    assert "num_layers 8, but the model has 6" in format_failures(
        check_bundle(bundle_copy, "fast", reference)
    )


def test_attention_outputs_are_read_by_layer_index(bundle_copy, model, clips):
    graph = load_graph(bundle_copy / DECODER)
    outputs = list(graph.graph.outputs)
    graph.graph.outputs.clear()
    graph.graph.outputs.extend(outputs[:-6] + outputs[:-7:-1])
    save_ort(graph, bundle_copy / DECODER)
    audio = clips[0].samples
    assert transcribe_long(open_export(bundle_copy), audio) == transcribe_long(model, audio)
