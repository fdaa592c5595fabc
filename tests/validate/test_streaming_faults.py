"""Fault injection in step modules and saved files, and the reference, on random weights."""

import json
import random
import shutil

import numpy as np
import onnx
import onnx_ir as ir
import pytest
import torch

from moonshine_export.catalog.catalog import read_record
from moonshine_export.export.streaming import layers, steps
from moonshine_export.export.streaming.quantization import (
    STEP_CONFIG,
    StepEngine,
    quantize_steps,
)
from moonshine_export.graph.onnx_file import serialize_model
from moonshine_export.graph.ort_file import load_graph
from moonshine_export.runtime.streaming.formats import FORMATS
from moonshine_export.upstream.streaming_source import open_streaming_source, to_runtime_windows
from moonshine_export.upstream.variants import find_variant
from moonshine_export.validate.pytorch_reference import PyTorchReference
from moonshine_export.validate.streaming.closed_loop import ClosedLoop
from moonshine_export.validate.streaming.programs import check_program
from moonshine_export.validate.weights import find_weight_mismatch
from moonshine_export.validate.weights.expected import (
    expect_streaming_decoder,
    expect_streaming_encoder,
)
from support.damage import choose_corruption, corrupt_weight, load_weights
from support.programs import format_failures
from support.validation import create_streaming_validator

TINY_EN = find_variant("streaming", "tiny-en")
CHANNEL_SCALES = torch.arange(4.0)


@pytest.fixture(scope="module")
def source(small_random_weights):
    return open_streaming_source(TINY_EN, stand_in=True)


@pytest.fixture(scope="module")
def reference(source, clips):
    return PyTorchReference(source.model, clips[0].samples[4000:30001])


def find_first_mismatch(source, reference, name, inject=lambda modules: None):
    contract = source.build_contract(name)
    modules = steps.build_steps(source, contract)
    inject(modules)
    engines = {
        g: StepEngine(modules[g.split("_")[0]], *specs)
        for g, specs in contract.get_signatures().items()
    }
    loop = ClosedLoop(contract, contract.get_buckets(), engines, len(source.pieces))
    loop.run(reference, "clip")
    return loop.results.first_mismatch


def shorten_left_context(modules, patch):
    encoder = modules["encoder"]
    encoder.windows = [(left - 1, right) for left, right in encoder.windows]


def shift_position(modules, patch):
    memory = modules["encoder"].compute_cross_kv
    modules["encoder"].compute_cross_kv = lambda x, position: memory(x, position + 1)


def drop_conv_state(modules, patch):
    conv2 = modules["encoder"].frontend.conv2
    conv2.register_forward_pre_hook(lambda _, inputs: (inputs[0], 0 * inputs[1]))


def deinterleave_rope(modules, patch):
    decoder, order = modules["decoder"], [0, 2, 4, 6, 1, 3, 5, 7, *range(8, 16)]
    decoder.cosines.data, decoder.sines.data = decoder.cosines[:, order], decoder.sines[:, order]
    decoder.partner.data = decoder.partner[order][:, order]


def drop_gamma_offset(modules, patch):
    scale = modules["encoder"].layers[2].mlp_norm.scale
    scale.data = scale - 1


def double_position_embeddings(modules, patch):
    modules["encoder"].positions.data = 2 * modules["encoder"].positions


def unmask_memory(modules, patch):
    modules["decoder"].build_cross_attention_mask = lambda bucket, _: torch.zeros(bucket.frames)


def weaken_mask(modules, patch):
    patch.setattr(layers, "MASKED", -1e4)


def swap_gate_halves(modules, patch):
    for tensor in modules["decoder"].layers[1].fc1.parameters():
        tensor.data = tensor.roll(len(tensor) // 2, 0)


def swap_norms(modules, patch):
    layer = modules["decoder"].layers[0]
    layer.cross_norm, layer.mlp_norm = layer.mlp_norm, layer.cross_norm


def scale_queries_by_hidden_size(modules, patch):
    weight = modules["encoder"].layers[0].qkv.weight
    weight[:32] *= (16 / (40 / 2)) ** 0.5


@pytest.mark.parametrize("contract", ["anira", "fast"])
@pytest.mark.parametrize(
    ("inject", "message"),
    [
        (lambda *_: None, None),
        (shorten_left_context, "the encoder's k_cross"),
        (shift_position, "step 0: the encoder's k_cross"),
        (drop_conv_state, "step 1: the encoder's"),
        (deinterleave_rope, "position 1: the decoder's k_new"),
        (drop_gamma_offset, "step 0: the encoder's k_cross"),
        (double_position_embeddings, "step 0: the encoder's k_cross"),
        (unmask_memory, "step 0, position 0: the decoder's"),
        (weaken_mask, "unused cache positions change the logits"),
        (swap_gate_halves, "first in layer 2"),
        (swap_norms, "first in layer 1"),
        (scale_queries_by_hidden_size, "step 0: the encoder's k_cross"),
    ],
)
def test_injected_fault_is_reported(source, reference, monkeypatch, contract, inject, message):
    mismatch = find_first_mismatch(
        source, reference, contract, lambda modules: inject(modules, monkeypatch)
    )
    assert message in mismatch if message else mismatch == ""


def test_reference_has_left_context_16_and_right_context_4(source):
    assert (
        to_runtime_windows([[16, 4], [16, 0]])
        == to_runtime_windows([[17, 5], [17, 1]])
        == [(16, 4), (16, 0)]
    )
    assert to_runtime_windows([[33, 5], [33, 1]]) == [(32, 4), (32, 0)]
    assert to_runtime_windows([[17, 5], [17, 0]]) == [(17, 5), (17, 0)]
    audio = torch.randn(1, 16000, generator=torch.manual_seed(0))
    attentions = source.model.model.encoder(
        audio, torch.ones_like(audio).long(), output_attentions=True
    ).attentions
    assert [attentions[layer][0, 0, 25].nonzero().ravel().tolist() for layer in (0, 2)] == [
        list(range(9, 30)),
        list(range(9, 26)),
    ]


def test_the_reference_passes_a_mask_and_whole_steps(source, clips):
    # Neither length is a multiple of 80. Without a mask, early frames would attend to later audio.
    short, long = (PyTorchReference(source.model, clips[0].samples[:n]) for n in (16001, 40001))
    assert short.cross_kv[0].shape[2] == 75
    np.testing.assert_allclose(short.cross_kv[0][:, :, :30], long.cross_kv[0][:, :, :30], atol=1e-4)


def test_reference_scoring_is_idempotent(reference):
    text = reference.decode_greedy(6, 32768)
    first, second = (reference.score([1, *text], 100).logits for _ in range(2))
    assert np.array_equal(first, second)
    assert first.argmax(axis=1)[:-1].tolist() == text


def test_random_weight_tokens_vary_and_depend_on_the_audio(source, reference, clips):
    other = PyTorchReference(source.model, clips[1].samples[:30000]).decode_greedy(12, 32768)
    assert reference.decode_greedy(12, 32768) != other
    assert len(set(other)) > 2


def test_a_config_without_its_key_value_heads_loads(checkpoint, tmp_path):
    directory = shutil.copytree(checkpoint, tmp_path / "checkpoint")
    config = json.loads((directory / "config.json").read_text())
    del config["num_key_value_heads"]
    (directory / "config.json").write_text(json.dumps(config))
    assert open_streaming_source(TINY_EN, str(directory)).model.config.num_key_value_heads == 2


def join_failure_notes(*arguments, **options):
    return " ".join(collect_failures(*arguments, **options).values())


def collect_failures(export, checkpoint, format_name, contract="anira", int8=False):
    source = open_streaming_source(TINY_EN, str(checkpoint))
    checks = create_streaming_validator(source, contract, int8).check_format(
        export, FORMATS[format_name]
    )
    return {check.name: check.note for check in checks if check.status == "failed"}


def test_corrupt_weight_in_an_mlpackage_fails(anira_export, checkpoint, tmp_path):
    directory = shutil.copytree(anira_export, tmp_path / "export")
    weights = np.memmap(next(directory.glob("coreml/encoder.mlpackage/**/weight.bin")), "<f4", "r+")
    weights[-100] += 1
    weights.flush()
    assert "step 0: the encoder's" in join_failure_notes(directory, checkpoint, "mlpackage")


def test_reordered_inputs_fail(anira_export, checkpoint, tmp_path):
    directory = shutil.copytree(anira_export, tmp_path / "export")
    model = load_graph(directory / "decoder.onnx")
    model.graph.inputs.append(model.graph.inputs.pop(1))
    (directory / "decoder.onnx").write_bytes(serialize_model(model))
    assert "input 1 is k_self, expected position" in join_failure_notes(
        directory, checkpoint, "onnx"
    )


def test_wrong_int8_scale_fails(int8_export, checkpoint, tmp_path):
    directory = shutil.copytree(int8_export, tmp_path / "export")
    model = load_graph(directory / "encoder.onnx")
    scale = model.graph.initializers["cross.weight.scale"]
    scale.const_value = ir.tensor(scale.const_value.numpy() * 1.3, name=scale.name)
    (directory / "encoder.onnx").write_bytes(serialize_model(model))
    notes = join_failure_notes(directory, checkpoint, "onnx", "fast", int8=True)
    assert "encoder error (" in notes and "encoder_attn.k_proj.weight differs" in notes


def test_only_the_faulty_decoder_buckets_fail(int8_export, checkpoint, tmp_path):
    directory = shutil.copytree(int8_export, tmp_path / "export")
    faults = {"decoder_b1_m400": (0, 1.3), "decoder_b1_m800": (3, 0.0)}
    for graph, (index, factor) in faults.items():
        model = onnx.load(directory / f"{graph}.onnx", load_external_data=False)
        name = model.graph.output[index].name
        for node in model.graph.node:
            node.output[:] = ["inner" if output == name else output for output in node.output]
        model.graph.initializer.append(onnx.numpy_helper.from_array(np.float32(factor), "factor"))
        model.graph.node.append(onnx.helper.make_node("Mul", ["inner", "factor"], [name]))
        (directory / f"{graph}.onnx").write_bytes(model.SerializeToString())
    notes = collect_failures(directory, checkpoint, "onnx", "fast", int8=True)
    notes.pop("onnx closed loop", None)
    assert {name: note.split(" (")[0] for name, note in notes.items()} == {
        "onnx decoder_b1_m400": "logits error",
        "onnx decoder_b1_m800": "attention error",
    }


@pytest.mark.parametrize("export", ["anira", "fast", "int8"], indirect=True)
def test_random_weight_corruption_is_detected(export, checkpoint, tmp_path):
    source = open_streaming_source(TINY_EN, checkpoint)
    contract = source.build_contract(read_record(export).options.contract)
    for path in export.glob("*.onnx*"):
        shutil.copy(path, tmp_path)
    rng = random.Random(0)
    for graph in contract.get_signatures():
        path = tmp_path / f"{graph}.onnx"
        if graph == "encoder":
            expected = expect_streaming_encoder(source.model, contract)
        else:
            expected = expect_streaming_decoder(source.model)
        weights = load_weights(path)
        for _ in range(4):
            name, *corruption = choose_corruption(weights, rng)
            with corrupt_weight([path, *tmp_path.glob("*_data")], weights[name], *corruption):
                assert find_weight_mismatch(path, expected), (graph, name, corruption)


def test_probes_detect_local_corruption_in_an_xnnpack_program(
    int8_xnnpack_export, single_bucket, checkpoint, tmp_path
):
    directory = shutil.copytree(int8_xnnpack_export, tmp_path / "export")
    source = open_streaming_source(TINY_EN, checkpoint)
    quantized = quantize_steps(
        steps.build_steps(source, source.build_contract("fast")), STEP_CONFIG
    )
    decoder, files = quantized["decoder"], [directory / "executorch/decoder.pte"]
    # No clip has this token, so only the probes read its row. Tied weights have equal scales.
    with (
        corrupt_weight(files, decoder.head.scale.numpy(), np.s_[7], 0.5),
        corrupt_weight(files, decoder.embedding.weight.numpy(), np.s_[9], 0),
    ):
        notes = join_failure_notes(directory, checkpoint, "xnnpack", "fast", int8=True)
    assert "worst channel's error (logits" in notes and "worst token's error (token 9)" in notes


def test_a_config_that_contradicts_the_checkpoint_fails(fast_export, checkpoint, tmp_path):
    for name in ("config.json", "tokenizer.bin"):
        shutil.copy(fast_export / name, tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | {"lookahead": 3}))
    source = open_streaming_source(TINY_EN, checkpoint)
    report = create_streaming_validator(source, "fast", False).run(tmp_path)
    assert (
        format_failures(report) == "config.json: config.json has lookahead 3, but the model has 4"
    )


def test_matmul_on_a_portable_kernel_fails(tmp_path):
    from executorch.exir import to_edge

    program = torch.export.export(layers.Linear(torch.ones(4, 4)), (torch.ones(2, 4),))
    (tmp_path / "plain.pte").write_bytes(to_edge(program).to_executorch().buffer)
    assert "mm fell back to a portable kernel" in check_program(tmp_path, "plain.pte")[0].note


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (torch.sigmoid, ""),
        (lambda x: x.mean(1, keepdim=True), "ExecuTorch 1.3.1 has no XNNStaticMean"),
        (lambda x: x.cummin(1).values, "ExecuTorch 1.3.1 has no aten::cummin.out"),
        (lambda x: x * x, ""),
        (
            lambda x: x * CHANNEL_SCALES,
            "ExecuTorch 1.3.1 has no XNNMultiply with a constant operand",
        ),
    ],
)
def test_an_operator_that_executorch_1_3_1_lacks_fails_by_name(tmp_path, function, expected):
    from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
    from executorch.exir import EdgeCompileConfig, to_edge_transform_and_lower

    class Module(torch.nn.Module):
        def forward(self, x):
            return function(x)

    edge = to_edge_transform_and_lower(
        torch.export.export(Module(), (torch.ones(2, 4),)),
        partitioner=[XnnpackPartitioner()],
        compile_config=EdgeCompileConfig(_check_ir_validity=False),
    )
    (tmp_path / "new.pte").write_bytes(edge.to_executorch().buffer)
    check = check_program(tmp_path, "new.pte")[1]
    assert (check.status, check.note) == ("failed" if expected else "passed", expected)
